// The output is linear in input, weight and mask, and linear in each coordinate within a cell. So its derivative along
// any direction is a sum of deformable convolutions, and derivatives of every order come from the two operators.
#include "mylib/deform_conv2d.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <algorithm>

#include "autograd/node.h"
#include "ops/deform/checks.h"

namespace mylib::autograd {
namespace {

using deform::kBias;
using deform::kInput;
using deform::kMask;
using deform::kOffset;
using deform::kOperandCount;
using deform::kWeight;

// `Tensors` below hold one tensor for each deform::Operand; an undefined one stands for zeros.

std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::make_optional(tensor) : std::nullopt;
}

void add_to(at::Tensor& sum, const at::Tensor& term) {
  if (term.defined()) sum = sum.defined() ? sum + term : term;
}

Tensors each(at::Tensor (*function)(const at::Tensor&), Tensors tensors) {
  for (at::Tensor& tensor : tensors) tensor = function(tensor);
  return tensors;
}

bool any_defined(const Tensors& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const at::Tensor& tensor) { return tensor.defined(); });
}

// A call's stride, padding and dilation.
class Convolution {
 public:
  Convolution(c10::SymIntArrayRef stride, c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation)
      : sizes_{stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1]} {}
  explicit Convolution(std::vector<c10::SymInt> sizes) : sizes_(std::move(sizes)) {}

  const std::vector<c10::SymInt>& sizes() const { return sizes_; }

  at::Tensor forward(const Tensors& point) const {
    return ops::deform_conv2d(point[kInput], point[kOffset], point[kWeight], std::nullopt, pair(0), pair(1), pair(2),
                              if_defined(point[kMask]));
  }

  Tensors backward(const at::Tensor& grad, const Tensors& point, int64_t wanted) const {
    const auto results =
        ops::detail::_deform_conv2d_backward(grad, point[kInput], point[kOffset], point[kWeight], pair(0), pair(1),
                                             pair(2), if_defined(point[kMask]), wanted);
    return only(wanted, std::apply([](const auto&... result) { return Tensors{result...}; }, results));
  }

  static Tensors only(int64_t wanted, Tensors tensors) {
    for (int i = 0; i < kOperandCount; ++i) {
      if (!deform::wants(wanted, i)) tensors[i].reset();
    }
    return tensors;
  }

  // The offsets along `axis` that move each sample to the start of its cell, rounded as the kernels round.
  at::Tensor cell_starts(const Tensors& point, int axis) const {
    const at::Tensor offsets = along(point[kOffset], axis).detach();
    const c10::SymInt rows = point[kWeight].sym_size(2), columns = point[kWeight].sym_size(3);
    const auto count = [&](const c10::SymInt& end) { return at::arange(end, offsets.options().dtype(at::kLong)); };
    const at::Tensor taps = count(offsets.sym_size(1));
    const at::Tensor in_kernel = axis == 0 ? taps.floor_divide(columns).remainder(rows) : taps.remainder(columns);
    const at::Tensor origins = count(offsets.sym_size(2 + axis)) * pair(0)[axis] - pair(1)[axis];
    const at::Tensor grid =
        ((in_kernel * pair(2)[axis]).view({-1, 1, 1}) + origins.unsqueeze(1 - axis)).to(offsets.dtype());
    return (grid + offsets).floor() - grid;
  }

  static at::Tensor along(const at::Tensor& offset, int axis) { return offset.slice(1, axis, std::nullopt, 2); }

  static at::Tensor interleave(int axis, const at::Tensor& on_axis, const at::Tensor& across) {
    return (axis == 0 ? at::stack({on_axis, across}, 2) : at::stack({across, on_axis}, 2)).flatten(1, 2);
  }

 private:
  c10::SymIntArrayRef pair(int index) const { return c10::SymIntArrayRef(sizes_).slice(2 * index, 2); }

  std::vector<c10::SymInt> sizes_;
};

// The derivative of the output at the `given` operands along `direction`, as a sum of convolutions.
class Derivative {
 public:
  // Terms cancel, so they are computed in float32 or wider.
  Derivative(const Convolution& convolution, const Tensors& given, const Tensors& direction)
      : convolution_(convolution), given_(given), dtype_(at::kFloat) {
    for (const at::Tensor& tensor : given) {
      if (tensor.defined()) dtype_ = c10::promoteTypes(dtype_, tensor.scalar_type());
    }
    const Tensors point = widened(given), step = widened(direction);
    bias_step_ = step[kBias];
    for (const int operand : {kInput, kWeight, kMask}) {
      if (!step[operand].defined()) continue;
      terms_.push_back({point, operand});
      terms_.back().point[operand] = step[operand];
    }
    // The slope along an axis is the value at the end of the cell less that at its start.
    for (int axis = 0; step[kOffset].defined() && axis < 2; ++axis) {
      const at::Tensor start = convolution.cell_starts(point, axis),
                       across = Convolution::along(point[kOffset], 1 - axis);
      const at::Tensor speed = Convolution::along(step[kOffset], axis);
      for (const bool end : {false, true}) {
        Term term{point, kOffset, axis, end ? speed : -speed};
        term.point[kOffset] = Convolution::interleave(axis, end ? start + 1 : start, across);
        term.point[kMask] = point[kMask].defined() ? point[kMask] * term.mask_factor : term.mask_factor;
        terms_.push_back(std::move(term));
      }
    }
  }

  // `like` has the output's shape and dtype.
  at::Tensor value(const at::Tensor& like) const {
    at::Tensor sum;
    for (const Term& term : terms_) add_to(sum, convolution_.forward(term.point));
    if (!sum.defined()) sum = at::zeros_like(like);
    if (bias_step_.defined()) sum = sum + bias_step_.view({-1, 1, 1});
    return sum.to(like.scalar_type());
  }

  // The gradient of `value` with respect to the point: a product with the Hessian.
  Tensors gradients(const at::Tensor& grad, int64_t wanted) const {
    Tensors sums(kOperandCount);
    for (const Term& term : terms_) {
      const int64_t varying = wanted & ~(1 << kBias) & ~(term.operand == kOffset ? 0 : 1 << term.operand);
      if (varying == 0) continue;
      Tensors parts = convolution_.backward(grad.to(dtype_), term.point, varying);
      if (term.operand == kOffset && parts[kMask].defined()) parts[kMask] = parts[kMask] * term.mask_factor;
      if (term.operand == kOffset && parts[kOffset].defined()) {
        const at::Tensor across = Convolution::along(parts[kOffset], 1 - term.axis);
        parts[kOffset] = Convolution::interleave(term.axis, at::zeros_like(across), across);
      }
      for (int i = 0; i < kOperandCount; ++i) add_to(sums[i], parts[i]);
    }
    for (int i = 0; i < kOperandCount; ++i) {
      if (sums[i].defined()) sums[i] = sums[i].to(given_[i].scalar_type());
    }
    return sums;
  }

 private:
  struct Term {
    Tensors point;
    int operand;  // whose step this term is for
    int axis = 0;
    at::Tensor mask_factor = {};
  };

  Tensors widened(Tensors tensors) const {
    for (at::Tensor& tensor : tensors) tensor = tensor.defined() ? tensor.to(dtype_) : tensor;
    return tensors;
  }

  const c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  const Convolution& convolution_;
  Tensors given_;
  at::ScalarType dtype_;
  at::Tensor bias_step_;
  std::vector<Term> terms_;
};

int64_t as_bits(const std::vector<bool>& needed) {
  int64_t bits = 0;
  for (int i = 0; i < kOperandCount; ++i) bits |= int64_t{needed[i]} << i;
  return bits;
}

Tensors first_derivatives(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
  return Convolution(saved.sizes).backward(grads[0], saved.tensors, as_bits(needed));
}

// The backward's inputs are the operands and then `grad`.
Tensors second_derivatives(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
  const Convolution convolution(saved.sizes);
  const at::Tensor& grad = saved.tensors.back();
  const Tensors point(saved.tensors.begin(), saved.tensors.end() - 1);
  const Derivative derivative(convolution, point, Convolution::only(saved.constants[0].toInt(), grads));
  Tensors results = derivative.gradients(grad, as_bits(needed));
  results.push_back(needed.back() ? derivative.value(grad) : at::Tensor());
  return results;
}

at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                         c10::SymIntArrayRef dilation, const std::optional<at::Tensor>& mask) {
  const at::Tensor output =
      below_autograd(ops::deform_conv2d, input, offset, weight, bias, stride, padding, dilation, mask);
  const Tensors operands{input, offset, weight, bias.value_or(at::Tensor()), mask.value_or(at::Tensor())};
  const Convolution convolution(stride, padding, dilation);
  if (needs_graph(operands)) {
    record("DeformConv2dBackward", first_derivatives, operands, {output},
           {{input, offset, weight, at::Tensor(), operands[kMask]}, convolution.sizes()});
  }
  if (const Tensors tangents = each(tangent_of, operands); any_defined(tangents)) {
    set_tangent(output, Derivative(convolution, each(primal_of, operands), tangents).value(output));
  }
  return output;
}

ops::detail::DeformConv2dGradients deform_conv2d_backward(const at::Tensor& grad, const at::Tensor& input,
                                                          const at::Tensor& offset, const at::Tensor& weight,
                                                          c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                                          c10::SymIntArrayRef dilation,
                                                          const std::optional<at::Tensor>& mask, int64_t wanted) {
  const auto results = below_autograd(ops::detail::_deform_conv2d_backward, grad, input, offset, weight, stride,
                                      padding, dilation, mask, wanted);
  const Tensors outputs = std::apply([](const auto&... result) { return Tensors{result...}; }, results);
  const Tensors operands{input, offset, weight, at::Tensor(), mask.value_or(at::Tensor())};
  const Convolution convolution(stride, padding, dilation);
  Tensors inputs = operands;
  inputs.push_back(grad);
  if (needs_graph(inputs)) {
    record("DeformConv2dBackwardBackward", second_derivatives, inputs, outputs,
           {inputs, convolution.sizes(), {wanted}});
  }
  if (any_defined(each(tangent_of, inputs))) {
    const Tensors point = each(primal_of, operands);
    Tensors tangents = Derivative(convolution, point, each(tangent_of, operands)).gradients(primal_of(grad), wanted);
    if (const at::Tensor grad_tangent = tangent_of(grad); grad_tangent.defined()) {
      const Tensors linear_part = convolution.backward(grad_tangent.to(grad.scalar_type()), point, wanted);
      for (int i = 0; i < kOperandCount; ++i) add_to(tangents[i], linear_part[i]);
    }
    for (int i = 0; i < kOperandCount; ++i) {
      set_tangent(outputs[i], tangents[i].defined() ? tangents[i] : at::zeros_like(outputs[i]));
    }
  }
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("deform_conv2d", TORCH_FN(deform_conv2d));
  m.impl("_deform_conv2d_backward", TORCH_FN(deform_conv2d_backward));
}

}  // namespace mylib::autograd
