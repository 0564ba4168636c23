#include "mylib/new_empty_tensor.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <algorithm>
#include <limits>

#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"

namespace mylib::ops {

at::Tensor new_empty_tensor(const at::Tensor& input, c10::SymIntArrayRef shape) {
  static const auto op = find_operator<decltype(new_empty_tensor)>("mylib::new_empty_tensor");
  return op.call(input, shape);
}

at::Tensor detail::_new_empty_tensor_backward(const at::Tensor& grad, c10::SymIntArrayRef input_shape) {
  static const auto op = find_operator<decltype(_new_empty_tensor_backward)>("mylib::_new_empty_tensor_backward");
  return op.call(grad, input_shape);
}

namespace {

void check_sizes(const char* name, c10::SymIntArrayRef shape) {
  int64_t room = std::numeric_limits<int64_t>::max();
  for (const c10::SymInt& size : shape) {
    MYLIB_CHECK_SIZES(size.sym_ge(0), "new_empty_tensor: ", name, " must have no negative size, got ", shape);
    room /= std::max<int64_t>(size.maybe_as_int().value_or(1), 1);
  }
  TORCH_CHECK_VALUE(room > 0, "new_empty_tensor: the sizes other than 0 in ", name,
                    " must multiply to less than 2^63, got ", shape);
}

void check_no_elements(const char* name, c10::SymIntArrayRef shape) {
  c10::SymBool has_zero = false;
  for (const c10::SymInt& size : shape) has_zero = has_zero | size.sym_eq(0);
  MYLIB_CHECK_SIZES(has_zero, "new_empty_tensor: ", name, " must have a size of 0, and so no elements, got ", shape);
}

at::Tensor forward_kernel(const at::Tensor& input, c10::SymIntArrayRef shape) {
  check_no_elements("shape", shape);
  check_sizes("shape", shape);
  return at::empty_symint(shape, input.options());
}

at::Tensor backward_kernel(const at::Tensor& grad, c10::SymIntArrayRef input_shape) {
  check_sizes("input_shape", input_shape);
  check_no_elements("grad", grad.sym_sizes());
  return at::zeros_symint(input_shape, grad.options());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("new_empty_tensor(Tensor input, SymInt[] shape) -> Tensor", {at::Tag::pt2_compliant_tag});
  m.def("_new_empty_tensor_backward(Tensor grad, SymInt[] input_shape) -> Tensor", {at::Tag::pt2_compliant_tag});
}

// No element is read, so one kernel serves every device, Meta included.
TORCH_LIBRARY_IMPL(mylib, CompositeExplicitAutograd, m) {
  m.impl("new_empty_tensor", TORCH_FN(forward_kernel));
  m.impl("_new_empty_tensor_backward", TORCH_FN(backward_kernel));
}

}  // namespace mylib::ops
