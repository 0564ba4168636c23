#include "mylib/ms_deform_attn.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/base/dispatch.h"
#include "ops/sampling/attention_checks.h"

namespace mylib::ops {

at::Tensor ms_deform_attn(const at::Tensor& value, const at::Tensor& spatial_shapes,
                          const at::Tensor& sampling_locations, const at::Tensor& attention_weights) {
  static const auto op = find_operator<decltype(ms_deform_attn)>("mylib::ms_deform_attn");
  return op.call(value, spatial_shapes, sampling_locations, attention_weights);
}

detail::AttentionGradients detail::_ms_deform_attn_backward(const at::Tensor& grad, const at::Tensor& value,
                                                            const at::Tensor& spatial_shapes,
                                                            const at::Tensor& sampling_locations,
                                                            const at::Tensor& attention_weights) {
  static const auto op = find_operator<decltype(_ms_deform_attn_backward)>("mylib::_ms_deform_attn_backward");
  return op.call(grad, value, spatial_shapes, sampling_locations, attention_weights);
}

namespace {

at::Tensor forward_meta(const at::Tensor& value, const at::Tensor& shapes, const at::Tensor& locations,
                        const at::Tensor& weights) {
  return at::empty_symint(checks::Attention(value, shapes, locations, weights).output_shape(), value.options());
}

detail::AttentionGradients backward_meta(const at::Tensor& grad, const at::Tensor& value, const at::Tensor& shapes,
                                         const at::Tensor& locations, const at::Tensor& weights) {
  checks::Attention(value, shapes, locations, weights).check_grad(grad);
  const auto like = [](const at::Tensor& tensor) { return at::empty_symint(tensor.sym_sizes(), tensor.options()); };
  return {like(value), like(locations), like(weights)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "ms_deform_attn(Tensor value, Tensor spatial_shapes, Tensor sampling_locations, Tensor attention_weights) "
      "-> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_ms_deform_attn_backward(Tensor grad, Tensor value, Tensor spatial_shapes, Tensor sampling_locations, "
      "Tensor attention_weights) -> (Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("ms_deform_attn", TORCH_FN(forward_meta));
  m.impl("_ms_deform_attn_backward", TORCH_FN(backward_meta));
}

}  // namespace mylib::ops
