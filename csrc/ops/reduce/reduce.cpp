#include "mylib/reduce.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"
#include "ops/reduce/checks.h"

namespace mylib::ops {

at::Tensor reduce_min(const at::Tensor& input, at::OptionalIntArrayRef dim, bool keepdim) {
  static const auto op = find_operator<decltype(reduce_min)>("mylib::reduce_min");
  return op.call(input, dim, keepdim);
}

at::Tensor reduce_max(const at::Tensor& input, at::OptionalIntArrayRef dim, bool keepdim) {
  static const auto op = find_operator<decltype(reduce_max)>("mylib::reduce_max");
  return op.call(input, dim, keepdim);
}

at::Tensor detail::_reduce_backward(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& result,
                                    at::OptionalIntArrayRef dim, bool keepdim, bool largest) {
  static const auto op = find_operator<decltype(_reduce_backward)>("mylib::_reduce_backward");
  return op.call(grad, input, result, dim, keepdim, largest);
}

namespace {

template <bool kLargest>
at::Tensor reduce_meta(const at::Tensor& input, at::OptionalIntArrayRef dim, bool keepdim) {
  return checks::Reduction(input, dim, keepdim, kLargest).empty_result();
}

at::Tensor reduce_backward_meta(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& result,
                                at::OptionalIntArrayRef dim, bool keepdim, bool largest) {
  return checks::Reduction(input, dim, keepdim, largest).empty_grad_input(grad, result);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("reduce_min(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor", {at::Tag::pt2_compliant_tag});
  m.def("reduce_max(Tensor input, int[1]? dim=None, bool keepdim=False) -> Tensor", {at::Tag::pt2_compliant_tag});
  m.def("_reduce_backward(Tensor grad, Tensor input, Tensor result, int[1]? dim, bool keepdim, bool largest) -> Tensor",
        {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("reduce_min", TORCH_FN(reduce_meta<false>));
  m.impl("reduce_max", TORCH_FN(reduce_meta<true>));
  m.impl("_reduce_backward", TORCH_FN(reduce_backward_meta));
}

}  // namespace mylib::ops
