#include "mylib/roi_pool.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"

namespace mylib::ops {

at::Tensor roi_pool(const at::Tensor& input, const at::Tensor& boxes, c10::SymIntArrayRef output_size,
                    double spatial_scale) {
  static const auto op = find_operator<decltype(roi_pool)>("mylib::roi_pool");
  return op.call(input, boxes, output_size, spatial_scale);
}

namespace detail {

std::tuple<at::Tensor, at::Tensor> _roi_pool_with_argmax(const at::Tensor& input, const at::Tensor& boxes,
                                                         c10::SymIntArrayRef output_size, double spatial_scale) {
  static const auto op = find_operator<decltype(_roi_pool_with_argmax)>("mylib::_roi_pool_with_argmax");
  return op.call(input, boxes, output_size, spatial_scale);
}

at::Tensor _roi_pool_backward(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size,
                              bool channels_last, const at::Tensor& argmax) {
  static const auto op = find_operator<decltype(_roi_pool_backward)>("mylib::_roi_pool_backward");
  return op.call(grad, boxes, input_size, channels_last, argmax);
}

at::Tensor _roi_pool_gather(const at::Tensor& input, const at::Tensor& boxes, const at::Tensor& argmax) {
  static const auto op = find_operator<decltype(_roi_pool_gather)>("mylib::_roi_pool_gather");
  return op.call(input, boxes, argmax);
}

}  // namespace detail

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("roi_pool(Tensor input, Tensor boxes, SymInt[2] output_size, float spatial_scale=1.0) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.def(
      "_roi_pool_with_argmax(Tensor input, Tensor boxes, SymInt[2] output_size, float spatial_scale) -> (Tensor, "
      "Tensor)",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_roi_pool_backward(Tensor grad, Tensor boxes, SymInt[] input_size, bool channels_last, Tensor argmax) -> "
      "Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def("_roi_pool_gather(Tensor input, Tensor boxes, Tensor argmax) -> Tensor", {at::Tag::pt2_compliant_tag});
}

}  // namespace mylib::ops
