#include "mylib/nms_groups.h"

#include <torch/library.h>

#include "ops/base/dispatch.h"
#include "ops/nms/checks.h"

namespace mylib {

OverlapMode checks::check_nms_groups(const at::Tensor& boxes, const at::Tensor& scores,
                                     const std::optional<at::Tensor>& idxs, std::string_view mode) {
  if (boxes.dim() == 2) {
    TORCH_CHECK_VALUE(boxes.sym_size(1) == 4 || are_rotated(boxes), "nms_groups: boxes must have shape [",
                      boxes.sym_size(0), ", 4] or [", boxes.sym_size(0), ", 5], got ", boxes.sym_sizes());
  }
  return check_nms("nms_groups", boxes, are_rotated(boxes) ? 5 : 4, scores, idxs, std::nullopt, mode);
}

namespace ops {

at::Tensor nms_groups(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                      const std::optional<at::Tensor>& idxs, std::string_view mode) {
  static const auto op = find_operator<decltype(nms_groups)>("mylib::nms_groups");
  return op.call(boxes, scores, iou_threshold, idxs, mode);
}

namespace {

at::Tensor nms_groups_meta(const at::Tensor& boxes, const at::Tensor& scores, double,
                           const std::optional<at::Tensor>& idxs, std::string_view mode) {
  checks::check_nms_groups(boxes, scores, idxs, mode);
  return boxes.new_empty_symint({boxes.sym_size(0)}, at::kLong);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("nms_groups(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, str mode='iou') -> Tensor",
        {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("nms_groups", TORCH_FN(nms_groups_meta));
}

}  // namespace ops
}  // namespace mylib
