#pragma once

#include <cstdint>

#include "common/focal_loss.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// Contiguous values of any floating dtype.
struct FocalArray {
  void* data;
  Dtype dtype;
};

struct FocalProblem {
  FocalOptions options;
  int64_t count;
  bool wide;  // whether to compute in double
  FocalArray logits, targets, output;

  FocalArray upstream;
  int64_t upstream_stride;  // 0 or 1
  double scale;

  FocalOptionList alpha, gamma;  // if they have values, they take the place of `options`
};

// Without an output, fills `block_sums` with `focal_blocks(count)` partial sums.
int64_t focal_blocks(int64_t count);
void launch_focal_loss(Stream stream, const FocalProblem& problem, double* block_sums);

void launch_focal_gradient(Stream stream, const FocalProblem& problem, FocalPart part);

}  // namespace mylib::cuda
