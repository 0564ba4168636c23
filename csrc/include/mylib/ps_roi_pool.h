#pragma once

#include <ATen/core/Tensor.h>

#include "api.h"

namespace mylib::ops {

// Position-sensitive average of whole pixels: bin b of output channel c reads input channel c * bins + b.
MYLIB_API at::Tensor ps_roi_pool(const at::Tensor& input, const at::Tensor& boxes, c10::SymIntArrayRef output_size,
                                 double spatial_scale = 1.0);

namespace detail {

at::Tensor _ps_roi_pool_backward(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size,
                                 bool channels_last, double spatial_scale);

}  // namespace detail
}  // namespace mylib::ops
