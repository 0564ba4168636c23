#pragma once

#include <c10/core/ScalarType.h>

#include "common/detr.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

template <typename T>
struct DetrCosts {
  DetrBatch<T> batch;
  c10::ScalarType logit_type;
  DetrCostOptions options;
  const int64_t* counts;
  T* costs;
};

template <typename T>
struct DetrClassLoss {
  DetrBatch<T> batch;
  c10::ScalarType logit_type;
  DetrLossOptions options;
  const int64_t* owners;  // each query's object, as a row of the whole batch's truth, or -1
};

// Each function takes the queries from `begin` to `end`, which belong to one layer and one image.
template <Isa, typename T>
struct DetrKernels {
  static void fill_costs(const DetrCosts<T>& problem, int64_t begin, int64_t end);

  static double class_loss(const DetrClassLoss<T>& problem, int64_t begin, int64_t end);

  // `gradient` is that of all logits, in their type.
  static void fill_class_gradient(const DetrClassLoss<T>& problem, int64_t begin, int64_t end, T upstream,
                                  void* gradient);
};

}  // namespace mylib::cpu
