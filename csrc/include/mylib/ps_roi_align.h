#pragma once

#include <ATen/core/Tensor.h>

#include "api.h"

namespace mylib::ops {

// Position-sensitive roi_align: bin b of output channel c reads input channel c * bins + b.
MYLIB_API at::Tensor ps_roi_align(const at::Tensor& input, const at::Tensor& boxes, c10::SymIntArrayRef output_size,
                                  double spatial_scale = 1.0, int64_t sampling_ratio = -1);

namespace detail {

at::Tensor _ps_roi_align_backward(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size,
                                  bool channels_last, double spatial_scale, int64_t sampling_ratio);

}  // namespace detail
}  // namespace mylib::ops
