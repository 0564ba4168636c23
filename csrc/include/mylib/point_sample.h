#pragma once

#include <ATen/core/Tensor.h>

#include "api.h"

namespace mylib::ops {

// Bilinear samples of input [N, C, H, W] at points [N, P, 2], as (x, y) in 0..1; outside a map are zeros.
// Returns [N, C, P].
MYLIB_API at::Tensor point_sample(const at::Tensor& input, const at::Tensor& points);

}  // namespace mylib::ops
