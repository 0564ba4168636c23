// Both operators are linear maps from one shape to another, and each is the other's derivative.
#include "mylib/new_empty_tensor.h"

#include <torch/library.h>

#include "autograd/node.h"

namespace mylib::autograd {
namespace {

constexpr auto kForward = ops::new_empty_tensor;
constexpr auto kBackward = ops::detail::_new_empty_tensor_backward;

template <auto kTranspose>
Tensors gradient(const Tensors& grads, const Saved& saved, const std::vector<bool>&) {
  return {kTranspose(grads[0], saved.sizes)};
}

template <auto kOperator, auto kTranspose>
at::Tensor rule(const at::Tensor& input, c10::SymIntArrayRef shape) {
  const at::Tensor output = below_autograd(kOperator, input, shape);
  if (needs_graph({input})) {
    record("NewEmptyTensorBackward", gradient<kTranspose>, {input}, {output}, {{}, input.sym_sizes().vec()});
  }
  if (const at::Tensor tangent = tangent_of(input); tangent.defined()) set_tangent(output, kOperator(tangent, shape));
  return output;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("new_empty_tensor", rule<kForward, kBackward>);
  m.impl("_new_empty_tensor_backward", rule<kBackward, kForward>);
}

}  // namespace mylib::autograd
