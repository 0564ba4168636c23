#include "mylib/ps_roi_pool.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"

namespace mylib::ops {

at::Tensor ps_roi_pool(const at::Tensor& input, const at::Tensor& boxes, c10::SymIntArrayRef output_size,
                       double spatial_scale) {
  static const auto op = find_operator<decltype(ps_roi_pool)>("mylib::ps_roi_pool");
  return op.call(input, boxes, output_size, spatial_scale);
}

namespace detail {

at::Tensor _ps_roi_pool_backward(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size,
                                 bool channels_last, double spatial_scale) {
  static const auto op = find_operator<decltype(_ps_roi_pool_backward)>("mylib::_ps_roi_pool_backward");
  return op.call(grad, boxes, input_size, channels_last, spatial_scale);
}

}  // namespace detail

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("ps_roi_pool(Tensor input, Tensor boxes, SymInt[2] output_size, float spatial_scale=1.0) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.def(
      "_ps_roi_pool_backward(Tensor grad, Tensor boxes, SymInt[] input_size, bool channels_last, float spatial_scale) "
      "-> Tensor",
      {at::Tag::pt2_compliant_tag});
}

}  // namespace mylib::ops
