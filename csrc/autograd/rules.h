// Autograd rules that need nothing but an operator's schema: `m.impl("nms", no_gradient())`.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <string>
#include <vector>

namespace mylib::autograd {

// The results have no gradient, and the ATen calls inside the kernels are not recorded.
torch::CppFunction no_gradient();

// The rule of an operator `name` with one result and a definition (mylib/ops/_definition.py). `arguments` are the
// tensors that get a gradient; a result that is not floating has none.
//
// The kernel computes the result. Its first derivative comes from the operator
//   _name_backward(Tensor grad, <the arguments of name>, bool[N] needed) -> Tensor[]
// which returns the gradients that are needed, in order. The definition stands in where that operator has no kernel or
// does not exist, and gives higher derivatives, forward mode and torch.func.
torch::CppFunction gradients_for(std::vector<std::string> arguments);

// For such a backward operator. Autograd never differentiates it, and whoever else does gets an error.
torch::CppFunction not_differentiable();

// For rules that are written by hand: whether `op` has a kernel of its own on `device`, and the call of its definition,
// which autograd records. The definition does not check its arguments, so this does.
bool has_kernel(const c10::OperatorHandle& op, c10::Device device);
at::Tensor by_definition(const c10::OperatorHandle& op, torch::jit::Stack arguments);

}  // namespace mylib::autograd
