#include "mylib/roi_align_rotated.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"

namespace mylib::ops {

at::Tensor roi_align_rotated(const at::Tensor& input, const at::Tensor& boxes, c10::SymIntArrayRef output_size,
                             double spatial_scale, int64_t sampling_ratio, bool aligned) {
  static const auto op = find_operator<decltype(roi_align_rotated)>("mylib::roi_align_rotated");
  return op.call(input, boxes, output_size, spatial_scale, sampling_ratio, aligned);
}

namespace detail {

at::Tensor _roi_align_rotated_backward(const at::Tensor& grad, const at::Tensor& boxes, c10::SymIntArrayRef input_size,
                                       bool channels_last, double spatial_scale, int64_t sampling_ratio, bool aligned) {
  static const auto op = find_operator<decltype(_roi_align_rotated_backward)>("mylib::_roi_align_rotated_backward");
  return op.call(grad, boxes, input_size, channels_last, spatial_scale, sampling_ratio, aligned);
}

}  // namespace detail

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "roi_align_rotated(Tensor input, Tensor boxes, SymInt[2] output_size, float spatial_scale=1.0, int "
      "sampling_ratio=-1, bool aligned=True) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_roi_align_rotated_backward(Tensor grad, Tensor boxes, SymInt[] input_size, bool channels_last, float "
      "spatial_scale, int sampling_ratio, bool aligned) -> Tensor",
      {at::Tag::pt2_compliant_tag});
}

}  // namespace mylib::ops
