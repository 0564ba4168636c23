#include "mylib/multiscale_roi_align.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"

namespace mylib::ops {

at::Tensor multiscale_roi_align(at::TensorList features, const at::Tensor& boxes, c10::SymIntArrayRef output_size,
                                at::ArrayRef<double> scales, int64_t sampling_ratio, bool aligned,
                                double canonical_scale, int64_t canonical_level) {
  static const auto op = find_operator<decltype(multiscale_roi_align)>("mylib::multiscale_roi_align");
  return op.call(features, boxes, output_size, scales, sampling_ratio, aligned, canonical_scale, canonical_level);
}

namespace detail {

std::vector<at::Tensor> _multiscale_roi_align_backward(const at::Tensor& grad, const at::Tensor& boxes,
                                                       c10::SymIntArrayRef input_size, at::IntArrayRef channels_last,
                                                       at::ArrayRef<double> scales, int64_t sampling_ratio,
                                                       bool aligned, double canonical_scale, int64_t canonical_level) {
  static const auto op =
      find_operator<decltype(_multiscale_roi_align_backward)>("mylib::_multiscale_roi_align_backward");
  return op.call(grad, boxes, input_size, channels_last, scales, sampling_ratio, aligned, canonical_scale,
                 canonical_level);
}

}  // namespace detail

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "multiscale_roi_align(Tensor[] features, Tensor boxes, SymInt[2] output_size, float[] scales, int "
      "sampling_ratio=-1, bool aligned=False, float canonical_scale=224.0, int canonical_level=4) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_multiscale_roi_align_backward(Tensor grad, Tensor boxes, SymInt[] input_size, int[] channels_last, float[] "
      "scales, int sampling_ratio, bool aligned, float canonical_scale, int canonical_level) -> Tensor[]",
      {at::Tag::pt2_compliant_tag});
}

}  // namespace mylib::ops
