#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "api.h"

namespace mylib::ops {

// Pools each box (image index, x1, y1, x2, y2) of `input` [N, C, H, W] to [C, *output_size], by maximum.
MYLIB_API at::Tensor roi_pool(const at::Tensor& input, const at::Tensor& boxes, c10::SymIntArrayRef output_size,
                              double spatial_scale = 1.0);

namespace detail {

std::tuple<at::Tensor, at::Tensor> _roi_pool_with_argmax(const at::Tensor& input, const at::Tensor& boxes,
                                                         c10::SymIntArrayRef output_size, double spatial_scale);

at::Tensor _roi_pool_backward(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size,
                              bool channels_last, const at::Tensor& argmax);

// Reads `input` at `argmax`: the derivative of both roi_pool and its backward.
at::Tensor _roi_pool_gather(const at::Tensor& input, const at::Tensor& boxes, const at::Tensor& argmax);

}  // namespace detail
}  // namespace mylib::ops
