// With the ties fixed, the result is the mean of the tied entries, and the backward is the transpose of that mean.
// Both are linear, and each is the other's derivative.
#include "mylib/reduce.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include "autograd/linear.h"
#include "ops/reduce/checks.h"

namespace mylib::autograd {
namespace {

// A call of the forward and its result, which together say where the ties are.
struct Ties {
  at::Tensor input, result;
  std::optional<std::vector<int64_t>> dim;
  bool keepdim, largest;

  auto fields() { return std::tie(input, result, dim, keepdim, largest); }
  at::OptionalIntArrayRef dims() const { return dim ? at::OptionalIntArrayRef(*dim) : std::nullopt; }

  Tensors transpose(const Tensors& grads, const std::vector<bool>&) const {
    return {ops::detail::_reduce_backward(grads[0], input, result, dims(), keepdim, largest)};
  }

  Tensors apply(const Tensors& inputs) const {
    const at::Tensor& values = inputs[0];
    const checks::Reduction reduction(input, dims(), keepdim, largest);
    at::Tensor extreme = result;
    for (int64_t i = 0; i < input.dim() && !keepdim; ++i) {
      if (reduction.reduces(i)) extreme = extreme.unsqueeze(i);
    }
    const at::Tensor tied = input.eq(extreme).logical_or(input.isnan());
    const at::Tensor total = at::where(tied, values, 0).sum(dims(), keepdim, at::toOpMathType(values.scalar_type()));
    return {total.div(tied.sum(dims(), keepdim)).to(values.scalar_type())};
  }
};

std::optional<std::vector<int64_t>> owned(at::OptionalIntArrayRef dim) {
  return dim.has_value() ? std::optional(dim->vec()) : std::nullopt;
}

template <bool kLargest>
at::Tensor reduce(const at::Tensor& input, at::OptionalIntArrayRef dim, bool keepdim) {
  const at::Tensor result = below_autograd(kLargest ? ops::reduce_max : ops::reduce_min, input, dim, keepdim);
  const auto ties = [&] { return Ties{input, result, owned(dim), keepdim, kLargest}; };
  derive_linear(kLargest ? "ReduceMaxBackward" : "ReduceMinBackward", input, result, ties);
  return result;
}

at::Tensor reduce_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& result,
                           at::OptionalIntArrayRef dim, bool keepdim, bool largest) {
  const at::Tensor grad_input =
      below_autograd(ops::detail::_reduce_backward, grad, input, result, dim, keepdim, largest);
  const auto ties = [&] { return Ties{input.detach(), result.detach(), owned(dim), keepdim, largest}; };
  derive_transposed("ReduceBackwardBackward", grad, grad_input, ties);
  return grad_input;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("reduce_min", TORCH_FN(reduce<false>));
  m.impl("reduce_max", TORCH_FN(reduce<true>));
  m.impl("_reduce_backward", TORCH_FN(reduce_backward));
}

}  // namespace mylib::autograd
