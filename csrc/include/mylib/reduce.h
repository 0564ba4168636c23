#pragma once

#include <ATen/core/Tensor.h>

#include "api.h"

namespace mylib::ops {

// The smallest or largest value over the dimensions `dim`, or over all of them. NaN wins in both directions.
MYLIB_API at::Tensor reduce_min(const at::Tensor& input, at::OptionalIntArrayRef dim = std::nullopt,
                                bool keepdim = false);
MYLIB_API at::Tensor reduce_max(const at::Tensor& input, at::OptionalIntArrayRef dim = std::nullopt,
                                bool keepdim = false);

namespace detail {

// Splits `grad` evenly among the entries of `input` that tie with `result`, its maximum if `largest` or its minimum.
at::Tensor _reduce_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& result,
                            at::OptionalIntArrayRef dim, bool keepdim, bool largest);

}  // namespace detail
}  // namespace mylib::ops
