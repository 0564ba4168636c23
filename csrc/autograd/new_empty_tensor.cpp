// Both operators are linear maps from one shape to another, and each is the other's derivative.
#include "mylib/new_empty_tensor.h"

#include <torch/library.h>

#include "autograd/linear.h"

namespace mylib::autograd {
namespace {

struct Resizing {
  SymInts from, to;

  auto fields() { return std::tie(from, to); }
  Tensors apply(const Tensors& inputs) const { return {ops::new_empty_tensor(inputs[0], to)}; }
  Tensors transpose(const Tensors& grads, const std::vector<bool>&) const {
    return {ops::detail::_new_empty_tensor_backward(grads[0], from)};
  }
};

at::Tensor forward(const at::Tensor& input, c10::SymIntArrayRef shape) {
  const at::Tensor output = below_autograd(ops::new_empty_tensor, input, shape);
  derive_linear("NewEmptyTensorBackward", input, output,
                [&] { return Resizing{input.sym_sizes().vec(), shape.vec()}; });
  return output;
}

at::Tensor backward(const at::Tensor& grad, c10::SymIntArrayRef shape) {
  const at::Tensor output = below_autograd(ops::detail::_new_empty_tensor_backward, grad, shape);
  derive_transposed("NewEmptyTensorBackward", grad, output,
                    [&] { return Resizing{shape.vec(), grad.sym_sizes().vec()}; });
  return output;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("new_empty_tensor", TORCH_FN(forward));
  m.impl("_new_empty_tensor_backward", TORCH_FN(backward));
}

}  // namespace mylib::autograd
