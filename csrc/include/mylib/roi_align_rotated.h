#pragma once

#include <ATen/core/Tensor.h>

#include "api.h"

namespace mylib::ops {

// roi_align for boxes (image index, cx, cy, w, h, degrees counter-clockwise).
MYLIB_API at::Tensor roi_align_rotated(const at::Tensor& input, const at::Tensor& boxes,
                                       c10::SymIntArrayRef output_size, double spatial_scale = 1.0,
                                       int64_t sampling_ratio = -1, bool aligned = true);

namespace detail {

at::Tensor _roi_align_rotated_backward(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size,
                                       bool channels_last, double spatial_scale, int64_t sampling_ratio, bool aligned);

}  // namespace detail
}  // namespace mylib::ops
