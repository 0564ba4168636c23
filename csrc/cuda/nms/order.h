#pragma once

#include <ATen/core/Tensor.h>

#include "cuda/nms/nms.h"
#include "ops/nms/arguments.h"

namespace mylib::cuda {

// The indices of a list of scores, best first and equal ones as they came.
inline at::Tensor best_first(Stream stream, const at::Tensor& scores) {
  const at::Tensor values = in_compute_type(scores);
  const bool wide = values.scalar_type() == at::kDouble;
  const at::Tensor keys = values.new_empty({values.numel()}, wide ? at::kLong : at::kInt);
  launch_score_keys(stream, wide, values.const_data_ptr(), keys.numel(), keys.mutable_data_ptr());
  return std::get<1>(keys.sort(/*stable=*/std::optional<bool>(true), /*dim=*/0));
}

}  // namespace mylib::cuda
