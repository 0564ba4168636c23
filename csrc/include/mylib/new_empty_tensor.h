#pragma once

#include <ATen/core/Tensor.h>

#include "api.h"

namespace mylib::ops {

// A tensor of `shape`, which must have no elements, with the dtype and device of `input` and connected to it in the
// autograd graph.
MYLIB_API at::Tensor new_empty_tensor(const at::Tensor& input, c10::SymIntArrayRef shape);

namespace detail {

// Zeros of `input_shape`.
at::Tensor _new_empty_tensor_backward(const at::Tensor& grad, c10::SymIntArrayRef input_shape);

}  // namespace detail
}  // namespace mylib::ops
