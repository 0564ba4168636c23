#pragma once

#include "common/detr.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

template <typename T>
struct DetrCosts {
  DetrBatch<T> batch;
  Dtype logit_type;
  DetrCostOptions options;
  const int64_t* counts;  // null if there is no padding
  T* costs;
};

template <typename T>
struct DetrLosses {
  DetrBatch<T> batch;
  Dtype logit_type;
  DetrLossOptions options;
  const int64_t* matches;
  // Each query's object, as a row of the whole batch's truth. They must start with all bits set, which means none.
  unsigned long long* owners;

  T* terms;  // [layers, kDetrTerms, images * queries]

  const T* upstream;     // [layers, kDetrTerms]; with it, the gradients are written and not the terms
  void* logit_gradient;  // either may be null
  T* box_gradient;
};

template <typename T>
void launch_detr_costs(Stream stream, const DetrCosts<T>& problem);

template <typename T>
void launch_detr_losses(Stream stream, const DetrLosses<T>& problem);

}  // namespace mylib::cuda
