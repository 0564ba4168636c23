#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "common/focal_loss.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

// Contiguous values of the type that is computed in or, beside float, of a half type.
struct FocalArray {
  void* data = nullptr;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
};

struct FocalProblem {
  FocalOptions options;
  FocalArray logits, targets;
  FocalArray output;    // absent where only the sum of the losses is wanted
  FocalArray upstream;  // absent where it is `scale` everywhere
  double scale = 1;
  FocalOptionList alpha, gamma;  // where they came as tensors

  // Whether `options` holds for every element.
  bool is_uniform() const { return alpha.count == 1 && gamma.count == 1; }
};

template <Isa, typename T>
struct FocalKernels {
  // Computes the elements from `begin` to `end`. Without an output it returns their sum.
  static double run(const FocalProblem& problem, FocalPart part, int64_t begin, int64_t end);
};

}  // namespace mylib::cpu
