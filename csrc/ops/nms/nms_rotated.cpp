#include "mylib/nms_rotated.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"

namespace mylib::ops {

at::Tensor nms_rotated(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                       const std::optional<at::Tensor>& idxs, std::optional<c10::SymInt> max_output) {
  static const auto op = find_operator<decltype(nms_rotated)>("mylib::nms_rotated");
  return op.call(boxes, scores, iou_threshold, idxs, std::move(max_output));
}

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "nms_rotated(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, SymInt? max_output=None) "
      "-> Tensor",
      {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
}

}  // namespace mylib::ops
