#include "mylib/fuse_boxes.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"
#include "ops/nms/checks.h"

namespace mylib {

void checks::check_fuse_boxes(const at::Tensor& boxes, const at::Tensor& scores, const std::optional<at::Tensor>& idxs,
                              int64_t models) {
  check_nms("fuse_boxes", boxes, 4, scores, idxs, std::nullopt);
  TORCH_CHECK_VALUE(models >= 1, "fuse_boxes: models must be at least 1, got ", models);
}

namespace ops {

std::tuple<at::Tensor, at::Tensor, at::Tensor> fuse_boxes(const at::Tensor& boxes, const at::Tensor& scores,
                                                          double iou_threshold, const std::optional<at::Tensor>& idxs,
                                                          int64_t models) {
  static const auto op = find_operator<decltype(fuse_boxes)>("mylib::fuse_boxes");
  return op.call(boxes, scores, iou_threshold, idxs, models);
}

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "fuse_boxes(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, int models=1) "
      "-> (Tensor, Tensor, Tensor)",
      {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  // The shape rule is in Python, as that of nms is.
  m.def("_check_fuse_boxes(Tensor boxes, Tensor scores, Tensor? idxs, int models) -> ()", checks::check_fuse_boxes);
}

}  // namespace ops
}  // namespace mylib
