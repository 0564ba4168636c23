#pragma once

#include <ATen/core/Tensor.h>

namespace mylib::checks {

// So that a pixel's number and coordinates fit 32 bits.
constexpr int64_t kMaxPointSamplePixels = int64_t{1} << 30;

// Returns the result's shape.
c10::SymDimVector point_sample(const at::Tensor& input, const at::Tensor& points);

void point_sample_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& points);

}  // namespace mylib::checks
