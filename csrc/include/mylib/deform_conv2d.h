#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "api.h"

namespace mylib::ops {

// A convolution whose taps are moved by `offset` and scaled by `mask`. See docs/ops/deform_conv2d.md.
//
// input [N, C, H, W], offset [N, 2 * G * kH * kW, H', W'], weight [F, C / groups, kH, kW], bias [F] and
// mask [N, G * kH * kW, H', W'] give [N, F, H', W']. stride, padding and dilation are (height, width).
MYLIB_API at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                                   const std::optional<at::Tensor>& bias = std::nullopt,
                                   c10::SymIntArrayRef stride = {1, 1}, c10::SymIntArrayRef padding = {0, 0},
                                   c10::SymIntArrayRef dilation = {1, 1},
                                   const std::optional<at::Tensor>& mask = std::nullopt);

namespace detail {

// Of input, offset, weight, bias and mask. Bit i of `wanted` asks for the i-th; the others have the shape [0].
using DeformConv2dGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

MYLIB_API DeformConv2dGradients _deform_conv2d_backward(const at::Tensor& grad, const at::Tensor& input,
                                                        const at::Tensor& offset, const at::Tensor& weight,
                                                        c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                                        c10::SymIntArrayRef dilation,
                                                        const std::optional<at::Tensor>& mask, int64_t wanted);

}  // namespace detail
}  // namespace mylib::ops
