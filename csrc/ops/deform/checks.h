// Argument checks and result shapes of deform_conv2d, for every device.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <tuple>

#include "common/deform_conv2d.h"

namespace mylib::deform {

// The differentiable arguments, in the order of their gradients.
enum Operand { kInput, kOffset, kWeight, kBias, kMask, kOperandCount };

using Gradients = std::array<at::Tensor, kOperandCount>;
using GradientTuple = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

constexpr bool wants(int64_t wanted, int operand) {
  return (wanted >> operand) & 1;
}

// `bias` and `mask` are undefined when absent.
struct Arguments {
  at::Tensor input, offset, weight, bias, mask;
  c10::SymIntArrayRef stride, padding, dilation;
};

struct ResultSpec {
  c10::SymDimVector sizes;
  at::ScalarType dtype;
  at::MemoryFormat format;
};

// Checks the arguments and describes the output.
ResultSpec check_forward(const Arguments& arguments);

// Checks the arguments and describes each gradient.
std::array<ResultSpec, kOperandCount> check_backward(const at::Tensor& grad, const Arguments& arguments,
                                                     int64_t wanted);

// These two take checked arguments whose sizes are not symbolic.
Shape shape_of(const Arguments& arguments);

// The arguments that kernels take: if input, offset or mask is float64, all are.
Arguments promoted(const Arguments& arguments);

}  // namespace mylib::deform
