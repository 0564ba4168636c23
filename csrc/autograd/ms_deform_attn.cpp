// The output is linear in the value and in the weights. Inside its cell a sample is also linear in x and in y, so its
// slope along either is exactly the difference of two samples in that cell. A derivative in any direction is thus a sum
// of calls with other arguments, which is all that second_order.h needs.
#include "mylib/ms_deform_attn.h"

#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "autograd/rules.h"
#include "autograd/second_order.h"
#include "ops/sampling/attention_checks.h"

namespace mylib::autograd {
namespace {

// Positions in a list of operands, of their tangents or of their gradients.
enum Operand { kValue, kLocations, kWeights, kOperandCount };

at::Tensor attend(const Tensors& point, const at::Tensor& shapes) {
  return ops::ms_deform_attn(point[kValue], shapes, point[kLocations], point[kWeights]);
}

Tensors gradients_at(const Tensors& point, const at::Tensor& shapes, const at::Tensor& grad) {
  return as_list(ops::detail::_ms_deform_attn_backward(grad.to(point[kValue].scalar_type()), point[kValue], shapes,
                                                       point[kLocations], point[kWeights]));
}

// The derivative at `point` in `direction`, where an undefined tensor stands for zeros.
class Derivative {
 public:
  Derivative(const Tensors& point, const at::Tensor& shapes, const Tensors& direction) : shapes_(shapes) {
    const auto type = checks::Attention(point[kValue], shapes, point[kLocations], point[kWeights]).compute_type();
    const at::Tensor value = point[kValue].to(type), locations = point[kLocations].to(type), &weights = point[kWeights];
    if (direction[kValue].defined()) terms_.push_back({{direction[kValue].to(type), locations, weights}, kValue});
    if (direction[kWeights].defined()) terms_.push_back({{value, locations, direction[kWeights].to(type)}, kWeights});
    if (direction[kLocations].defined()) add_slopes(value, locations, weights, direction[kLocations]);
  }

  at::Tensor of_output(const at::Tensor& like) const {
    at::Tensor total;
    for (const Term& term : terms_) add_to(total, attend(term.point, shapes_));
    return as_dtype_or_zeros(total, like);
  }

  Tensors of_gradients(const at::Tensor& grad, OperandSet) const {
    Tensors totals(kOperandCount);
    for (const Term& term : terms_) {
      Tensors gradients = gradients_at(term.point, shapes_, grad);
      if (term.weight_factor.defined()) gradients[kWeights] = gradients[kWeights].mul(term.weight_factor);
      for (int operand = 0; operand < kOperandCount; ++operand) {
        if (operand != term.replaced) add_to(totals[operand], gradients[operand]);
      }
    }
    return totals;
  }

 private:
  struct Term {
    Tensors point;
    Operand replaced;  // the term does not depend on this operand; kOperandCount for none
    at::Tensor weight_factor = {};
  };

  // The cell is found with the kernel's own rounding. The two samples, half a pixel apart, are placed in float64.
  void add_slopes(const at::Tensor& value, const at::Tensor& locations, const at::Tensor& weights,
                  const at::Tensor& step) {
    const at::Tensor wide_value = value.to(at::kDouble), wide_locations = locations.to(at::kDouble);
    for (const int axis : {0, 1}) {
      const at::Tensor size = shapes_.narrow(1, 1 - axis, 1).to(locations.device(), at::kDouble);
      const at::Tensor along = locations.detach().select(-1, axis), across = wide_locations.select(-1, 1 - axis);
      const at::Tensor cell = along.mul(size.to(along.scalar_type())).sub(0.5).floor().to(at::kDouble);
      for (const int side : {-1, 1}) {
        const at::Tensor probe = cell.add(1 + 0.25 * side).div(size);
        const at::Tensor factor = step.select(-1, axis).mul(size).mul(2 * side);
        const at::Tensor moved = at::stack({axis == 0 ? probe : across, axis == 0 ? across : probe}, -1);
        terms_.push_back({{wide_value, moved, weights.mul(factor)}, kOperandCount, factor});
      }
    }
  }

  at::Tensor shapes_;
  std::vector<Term> terms_;
};

// The Function of second_order.h. Its backward operator always computes every gradient.
struct Attention {
  static constexpr OperandSet kAllOperands = (1 << kOperandCount) - 1;

  at::Tensor shapes;

  auto fields() { return std::tie(shapes); }
  static bool backward_reads(size_t) { return true; }
  Tensors gradients(const at::Tensor& grad, const Tensors& point, OperandSet) const {
    return gradients_at(point, shapes, grad);
  }
  Derivative derivative(const Tensors& point, const Tensors& direction) const { return {point, shapes, direction}; }
};

at::Tensor forward(const at::Tensor& value, const at::Tensor& shapes, const at::Tensor& locations,
                   const at::Tensor& weights) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("mylib::ms_deform_attn", "");
  if (!has_kernel(op, value.device())) return by_definition(op, {value, shapes, locations, weights});
  const at::Tensor output = below_autograd(ops::ms_deform_attn, value, shapes, locations, weights);
  derive_output("MsDeformAttnBackward", Attention{shapes}, {value, locations, weights}, output);
  return output;
}

ops::detail::AttentionGradients backward(const at::Tensor& grad, const at::Tensor& value, const at::Tensor& shapes,
                                         const at::Tensor& locations, const at::Tensor& weights) {
  const auto gradients = below_autograd(ops::detail::_ms_deform_attn_backward, grad, value, shapes, locations, weights);
  derive_gradients("MsDeformAttnBackwardBackward", Attention{shapes}, {value, locations, weights}, grad,
                   as_list(gradients), Attention::kAllOperands);
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("ms_deform_attn", TORCH_FN(forward));
  m.impl("_ms_deform_attn_backward", TORCH_FN(backward));
}

}  // namespace mylib::autograd
