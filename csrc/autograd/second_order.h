// The rule for an operator with one result, and for its backward operator, where the derivative in any direction can be
// written as a sum of calls to the two. The backward is the gradient of <grad, output>, whose Hessian is symmetric, so
// one formula gives both its tangent and its gradient, and derivatives of every order follow.
//
// A point, a direction or a list of gradients holds a tensor for each differentiable operand. An undefined one is
// absent, or stands for zeros. A Function is a state (see state.h) that holds the other arguments, and has
//   static bool backward_reads(size_t operand);
//   Tensors gradients(const at::Tensor& grad, const Tensors& point, OperandSet wanted) const;  // the backward operator
//   Derivative derivative(const Tensors& point, const Tensors& direction) const;
// A Derivative has
//   at::Tensor of_output(const at::Tensor& like) const;  // `like` has the output's shape and dtype
//   Tensors of_gradients(const at::Tensor& grad, OperandSet wanted) const;
#pragma once

#include <ATen/ops/zeros_like.h>

#include "autograd/node.h"
#include "autograd/state.h"
#include "autograd/tensor_lists.h"

namespace mylib::autograd {

using OperandSet = int64_t;  // bit i stands for operand i

inline Tensors only(OperandSet wanted, Tensors tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!(wanted >> i & 1)) tensors[i].reset();
  }
  return tensors;
}

template <typename... Results>
Tensors as_list(const std::tuple<Results...>& results) {
  return std::apply([](const auto&... result) { return Tensors{result...}; }, results);
}

inline at::Tensor as_dtype_or_zeros(const at::Tensor& total, const at::Tensor& like) {
  return total.defined() ? total.to(like.scalar_type()) : at::zeros_like(like);
}

namespace detail {

inline OperandSet as_set(const std::vector<bool>& needed, size_t operands) {
  OperandSet set = 0;
  for (size_t i = 0; i < operands; ++i) set |= OperandSet{needed[i]} << i;
  return set;
}

template <typename Function>
struct ForwardCall {
  Function function;
  Tensors point;

  auto fields() { return std::tie(function, point); }

  static Tensors gradient(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
    const auto call = restore<ForwardCall>(saved);
    return call.function.gradients(grads[0], call.point, as_set(needed, call.point.size()));
  }
};

// Its inputs are the operands and then `grad`.
template <typename Function>
struct BackwardCall {
  Function function;
  Tensors point;
  at::Tensor grad;
  OperandSet computed;

  auto fields() { return std::tie(function, point, grad, computed); }

  static Tensors gradient(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
    const auto call = restore<BackwardCall>(saved);
    const auto derivative = call.function.derivative(call.point, only(call.computed, grads));
    Tensors results = derivative.of_gradients(call.grad, as_set(needed, call.point.size()));
    results.push_back(needed.back() ? derivative.of_output(call.grad) : at::Tensor());
    return results;
  }
};

}  // namespace detail

// Gives its derivatives to the `output` of the function at `operands`.
template <typename Function>
void derive_output(const char* name, const Function& function, const Tensors& operands, const at::Tensor& output) {
  using Call = detail::ForwardCall<Function>;
  if (needs_graph(operands)) {
    Tensors point = operands;
    for (size_t i = 0; i < point.size(); ++i) {
      if (!Function::backward_reads(i)) point[i].reset();
    }
    record(name, Call::gradient, operands, {output}, save(Call{function, std::move(point)}));
  }
  if (any_tangent(operands)) {
    set_tangent(output, function.derivative(each(primal_of, operands), each(tangent_of, operands)).of_output(output));
  }
}

// Gives their derivatives to the `gradients` that the backward operator returned. Those not `computed` are
// placeholders.
template <typename Function>
void derive_gradients(const char* name, const Function& function, const Tensors& operands, const at::Tensor& grad,
                      const Tensors& gradients, OperandSet computed) {
  using Call = detail::BackwardCall<Function>;
  const Tensors inputs = joined(operands, grad);
  if (needs_graph(inputs))
    record(name, Call::gradient, inputs, gradients, save(Call{function, operands, grad, computed}));
  if (!any_tangent(inputs)) return;
  const Tensors point = each(primal_of, operands);
  Tensors tangents = function.derivative(point, each(tangent_of, operands)).of_gradients(primal_of(grad), computed);
  if (const at::Tensor grad_tangent = tangent_of(grad); grad_tangent.defined()) {
    const Tensors linear_part = function.gradients(grad_tangent.to(grad.scalar_type()), point, computed);
    for (size_t i = 0; i < tangents.size(); ++i) add_to(tangents[i], linear_part[i]);
  }
  for (size_t i = 0; i < tangents.size(); ++i) set_tangent(gradients[i], as_dtype_or_zeros(tangents[i], gradients[i]));
}

}  // namespace mylib::autograd
