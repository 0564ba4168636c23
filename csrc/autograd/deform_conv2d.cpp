// The output is linear in input, weight and mask, and linear in each coordinate within a cell, where a slope is the
// value at the end of the cell less that at its start. So its derivative along any direction is a sum of deformable
// convolutions, which is all that second_order.h needs.
#include "mylib/deform_conv2d.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include "autograd/second_order.h"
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

class Derivative;

// The Function of second_order.h.
struct Convolution {
  SymInts stride, padding, dilation;

  auto fields() { return std::tie(stride, padding, dilation); }
  static bool backward_reads(size_t operand) { return operand != kBias; }

  at::Tensor without_bias(const Tensors& point) const {
    return ops::deform_conv2d(point[kInput], point[kOffset], point[kWeight], std::nullopt, stride, padding, dilation,
                              if_defined(point[kMask]));
  }

  Tensors gradients(const at::Tensor& grad, const Tensors& point, OperandSet wanted) const {
    return only(wanted, as_list(ops::detail::_deform_conv2d_backward(grad, point[kInput], point[kOffset],
                                                                     point[kWeight], stride, padding, dilation,
                                                                     if_defined(point[kMask]), wanted)));
  }

  Derivative derivative(const Tensors& point, const Tensors& direction) const;

  // The offsets along `axis` that move each sample to the start of its cell, rounded as the kernels round.
  at::Tensor cell_starts(const Tensors& point, int axis) const {
    const at::Tensor offsets = along(point[kOffset], axis).detach();
    const c10::SymInt rows = point[kWeight].sym_size(2), columns = point[kWeight].sym_size(3);
    const auto count = [&](const c10::SymInt& end) { return at::arange(end, offsets.options().dtype(at::kLong)); };
    const at::Tensor taps = count(offsets.sym_size(1));
    const at::Tensor in_kernel = axis == 0 ? taps.floor_divide(columns).remainder(rows) : taps.remainder(columns);
    const at::Tensor origins = count(offsets.sym_size(2 + axis)) * stride[axis] - padding[axis];
    const at::Tensor grid =
        ((in_kernel * dilation[axis]).view({-1, 1, 1}) + origins.unsqueeze(1 - axis)).to(offsets.dtype());
    return (grid + offsets).floor() - grid;
  }

  static at::Tensor along(const at::Tensor& offset, int axis) { return offset.slice(1, axis, std::nullopt, 2); }

  static at::Tensor interleave(int axis, const at::Tensor& on_axis, const at::Tensor& across) {
    return (axis == 0 ? at::stack({on_axis, across}, 2) : at::stack({across, on_axis}, 2)).flatten(1, 2);
  }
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

  at::Tensor of_output(const at::Tensor& like) const {
    at::Tensor sum;
    for (const Term& term : terms_) add_to(sum, convolution_.without_bias(term.point));
    if (!sum.defined()) sum = at::zeros_like(like);
    if (bias_step_.defined()) sum = sum + bias_step_.view({-1, 1, 1});
    return sum.to(like.scalar_type());
  }

  // The gradient of `of_output` with respect to the point: a product with the Hessian.
  Tensors of_gradients(const at::Tensor& grad, OperandSet wanted) const {
    Tensors sums(kOperandCount);
    for (const Term& term : terms_) {
      const OperandSet varying = wanted & ~(1 << kBias) & ~(term.operand == kOffset ? 0 : 1 << term.operand);
      if (varying == 0) continue;
      Tensors parts = convolution_.gradients(grad.to(dtype_), term.point, varying);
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

Derivative Convolution::derivative(const Tensors& point, const Tensors& direction) const {
  return {*this, point, direction};
}

at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                         c10::SymIntArrayRef dilation, const std::optional<at::Tensor>& mask) {
  const at::Tensor output =
      below_autograd(ops::deform_conv2d, input, offset, weight, bias, stride, padding, dilation, mask);
  const Tensors operands{input, offset, weight, bias.value_or(at::Tensor()), mask.value_or(at::Tensor())};
  derive_output("DeformConv2dBackward", Convolution{stride.vec(), padding.vec(), dilation.vec()}, operands, output);
  return output;
}

ops::detail::DeformConv2dGradients deform_conv2d_backward(const at::Tensor& grad, const at::Tensor& input,
                                                          const at::Tensor& offset, const at::Tensor& weight,
                                                          c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                                          c10::SymIntArrayRef dilation,
                                                          const std::optional<at::Tensor>& mask, int64_t wanted) {
  const auto results = below_autograd(ops::detail::_deform_conv2d_backward, grad, input, offset, weight, stride,
                                      padding, dilation, mask, wanted);
  const Tensors operands{input, offset, weight, at::Tensor(), mask.value_or(at::Tensor())};
  derive_gradients("DeformConv2dBackwardBackward", Convolution{stride.vec(), padding.vec(), dilation.vec()}, operands,
                   grad, as_list(results), wanted);
  return results;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("deform_conv2d", TORCH_FN(deform_conv2d));
  m.impl("_deform_conv2d_backward", TORCH_FN(deform_conv2d_backward));
}

}  // namespace mylib::autograd
