#include "mylib/deform_conv2d.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/base/dispatch.h"
#include "ops/deform/checks.h"

namespace mylib::ops {

at::Tensor deform_conv2d(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                         c10::SymIntArrayRef dilation, const std::optional<at::Tensor>& mask) {
  static const auto op = find_operator<decltype(deform_conv2d)>("mylib::deform_conv2d");
  return op.call(input, offset, weight, bias, stride, padding, dilation, mask);
}

detail::DeformConv2dGradients detail::_deform_conv2d_backward(const at::Tensor& grad, const at::Tensor& input,
                                                              const at::Tensor& offset, const at::Tensor& weight,
                                                              c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                                                              c10::SymIntArrayRef dilation,
                                                              const std::optional<at::Tensor>& mask, int64_t wanted) {
  static const auto op = find_operator<decltype(_deform_conv2d_backward)>("mylib::_deform_conv2d_backward");
  return op.call(grad, input, offset, weight, stride, padding, dilation, mask, wanted);
}

namespace {

at::Tensor shape_only(const deform::ResultSpec& spec) {
  return at::empty_symint(spec.sizes, at::TensorOptions(at::kMeta).dtype(spec.dtype), spec.format);
}

at::Tensor forward_meta(const at::Tensor& input, const at::Tensor& offset, const at::Tensor& weight,
                        const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                        c10::SymIntArrayRef dilation, const std::optional<at::Tensor>& mask) {
  return shape_only(deform::check_forward(
      {input, offset, weight, bias.value_or(at::Tensor()), mask.value_or(at::Tensor()), stride, padding, dilation}));
}

detail::DeformConv2dGradients backward_meta(const at::Tensor& grad, const at::Tensor& input, const at::Tensor& offset,
                                            const at::Tensor& weight, c10::SymIntArrayRef stride,
                                            c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                            const std::optional<at::Tensor>& mask, int64_t wanted) {
  const auto specs = deform::check_backward(
      grad, {input, offset, weight, {}, mask.value_or(at::Tensor()), stride, padding, dilation}, wanted);
  return std::apply([](const auto&... spec) { return std::make_tuple(shape_only(spec)...); }, specs);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "deform_conv2d(Tensor input, Tensor offset, Tensor weight, Tensor? bias=None, SymInt[2] stride=[1, 1], "
      "SymInt[2] padding=[0, 0], SymInt[2] dilation=[1, 1], Tensor? mask=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_deform_conv2d_backward(Tensor grad, Tensor input, Tensor offset, Tensor weight, SymInt[2] stride, "
      "SymInt[2] padding, SymInt[2] dilation, Tensor? mask, int wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("deform_conv2d", TORCH_FN(forward_meta));
  m.impl("_deform_conv2d_backward", TORCH_FN(backward_meta));
}

}  // namespace mylib::ops
