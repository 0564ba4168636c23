#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

namespace mylib {

// A sum hands its gradient on as one number, expanded. That becomes a scalar; any other tensor stays as it is.
inline at::Tensor without_repeats(const at::Tensor& grad) {
  const bool uniform =
      std::all_of(grad.strides().begin(), grad.strides().end(), [](int64_t step) { return step == 0; });
  return uniform && grad.numel() > 0 ? grad.as_strided({}, {}) : grad;
}

}  // namespace mylib
