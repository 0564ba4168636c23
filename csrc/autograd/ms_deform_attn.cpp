// Higher derivatives are written with the two operators themselves.
//
// The output is linear in the value and in the weights. Inside its cell a sample is also linear in x and in y, so its
// slope along either is exactly the difference of two samples in that cell. A derivative in any direction is thus a sum
// of calls with other arguments. The backward is the gradient of <grad, output>, whose Hessian is symmetric, so one
// formula gives both its tangent and its gradient.
#include "mylib/ms_deform_attn.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <algorithm>

#include "autograd/node.h"
#include "autograd/rules.h"
#include "ops/sampling/attention_checks.h"

namespace mylib::autograd {
namespace {

// Positions in a list of operands, of their tangents or of their gradients.
enum Operand { kValue, kLocations, kWeights, kOperandCount };

at::Tensor attend(const Tensors& point, const at::Tensor& shapes) {
  return ops::ms_deform_attn(point[kValue], shapes, point[kLocations], point[kWeights]);
}

Tensors as_list(const ops::detail::AttentionGradients& gradients) {
  return {std::get<kValue>(gradients), std::get<kLocations>(gradients), std::get<kWeights>(gradients)};
}

Tensors gradients_at(const Tensors& point, const at::Tensor& shapes, const at::Tensor& grad) {
  return as_list(ops::detail::_ms_deform_attn_backward(grad.to(point[kValue].scalar_type()), point[kValue], shapes,
                                                       point[kLocations], point[kWeights]));
}

void accumulate(at::Tensor& total, const at::Tensor& term) {
  total = total.defined() ? total.add(term) : term;
}

at::Tensor finished(const at::Tensor& total, const at::Tensor& like) {
  return total.defined() ? total.to(like.scalar_type()) : at::zeros_like(like);
}

// The derivative at `point` in `direction`, where an undefined tensor stands for zeros.
class DirectionalDerivative {
 public:
  DirectionalDerivative(const Tensors& point, const at::Tensor& shapes, const Tensors& direction) : shapes_(shapes) {
    const auto type = checks::Attention(point[kValue], shapes, point[kLocations], point[kWeights]).compute_type();
    const at::Tensor value = point[kValue].to(type), locations = point[kLocations].to(type), &weights = point[kWeights];
    if (direction[kValue].defined()) terms_.push_back({{direction[kValue].to(type), locations, weights}, kValue});
    if (direction[kWeights].defined()) terms_.push_back({{value, locations, direction[kWeights].to(type)}, kWeights});
    if (direction[kLocations].defined()) add_slopes(value, locations, weights, direction[kLocations]);
  }

  at::Tensor of_output() const {
    at::Tensor total;
    for (const Term& term : terms_) accumulate(total, attend(term.point, shapes_));
    return total;
  }

  Tensors of_gradients(const at::Tensor& grad) const {
    Tensors totals(kOperandCount);
    for (const Term& term : terms_) {
      Tensors gradients = gradients_at(term.point, shapes_, grad);
      if (term.weight_factor.defined()) gradients[kWeights] = gradients[kWeights].mul(term.weight_factor);
      for (int operand = 0; operand < kOperandCount; ++operand) {
        if (operand != term.replaced) accumulate(totals[operand], gradients[operand]);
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

Tensors transformed(Tensors tensors, at::Tensor (*function)(const at::Tensor&)) {
  std::transform(tensors.begin(), tensors.end(), tensors.begin(), function);
  return tensors;
}

bool has_tangent(const Tensors& tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const at::Tensor& t) { return tangent_of(t).defined(); });
}

// Saved are the operands, the shapes, and for the backward its `grad`.
Tensors forward_gradient(const Tensors& grads, const Saved& saved, const std::vector<bool>&) {
  return gradients_at(saved.tensors, saved.tensors[kOperandCount], grads[0]);
}

Tensors backward_gradient(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
  const DirectionalDerivative derivative(saved.tensors, saved.tensors[kOperandCount], grads);
  Tensors results = derivative.of_gradients(saved.tensors.back());
  results.push_back(needed.back() ? derivative.of_output() : at::Tensor());
  return results;
}

at::Tensor forward(const at::Tensor& value, const at::Tensor& shapes, const at::Tensor& locations,
                   const at::Tensor& weights) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("mylib::ms_deform_attn", "");
  if (!has_kernel(op, value.device())) return by_definition(op, {value, shapes, locations, weights});
  const at::Tensor output = below_autograd(ops::ms_deform_attn, value, shapes, locations, weights);
  const Tensors point{value, locations, weights};
  if (needs_graph(point)) {
    record("MsDeformAttnBackward", forward_gradient, point, {output}, {{value, locations, weights, shapes}});
  }
  if (has_tangent(point)) {
    const DirectionalDerivative derivative(transformed(point, primal_of), shapes, transformed(point, tangent_of));
    set_tangent(output, finished(derivative.of_output(), output));
  }
  return output;
}

ops::detail::AttentionGradients backward(const at::Tensor& grad, const at::Tensor& value, const at::Tensor& shapes,
                                         const at::Tensor& locations, const at::Tensor& weights) {
  const auto gradients = below_autograd(ops::detail::_ms_deform_attn_backward, grad, value, shapes, locations, weights);
  const Tensors inputs{value, locations, weights, grad}, outputs = as_list(gradients);
  if (needs_graph(inputs)) {
    record("MsDeformAttnBackwardBackward", backward_gradient, inputs, outputs,
           {{value, locations, weights, shapes, grad}});
  }
  if (has_tangent(inputs)) {
    const Tensors point = transformed(inputs, primal_of), direction = transformed(inputs, tangent_of);
    Tensors tangents = DirectionalDerivative(point, shapes, direction).of_gradients(point.back());
    if (direction.back().defined()) {
      const Tensors from_grad = gradients_at(point, shapes, direction.back());
      for (int operand = 0; operand < kOperandCount; ++operand) accumulate(tangents[operand], from_grad[operand]);
    }
    for (int i = 0; i < kOperandCount; ++i) set_tangent(outputs[i], finished(tangents[i], outputs[i]));
  }
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("ms_deform_attn", TORCH_FN(forward));
  m.impl("_ms_deform_attn_backward", TORCH_FN(backward));
}

}  // namespace mylib::autograd
