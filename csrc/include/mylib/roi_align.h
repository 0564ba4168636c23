#pragma once

#include <ATen/core/Tensor.h>

#include "api.h"

namespace mylib::ops {

// Pools each box (image index, x1, y1, x2, y2) of `input` [N, C, H, W] to [C, *output_size], by bilinear sampling.
MYLIB_API at::Tensor roi_align(const at::Tensor& input, const at::Tensor& boxes, c10::SymIntArrayRef output_size,
                               double spatial_scale = 1.0, int64_t sampling_ratio = -1, bool aligned = false);

namespace detail {

at::Tensor _roi_align_backward(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size,
                               bool channels_last, double spatial_scale, int64_t sampling_ratio, bool aligned);

}  // namespace detail
}  // namespace mylib::ops
