#include "mylib/nms.h"

#include <torch/library.h>

#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"
#include "ops/boxes/options.h"
#include "ops/nms/checks.h"

namespace mylib {

OverlapMode checks::check_nms(const char* op, const at::Tensor& boxes, int64_t columns, const at::Tensor& scores,
                              const std::optional<at::Tensor>& idxs, const std::optional<c10::SymInt>& max_output,
                              std::string_view mode) {
  // `torch.tensor([])` is a common way to say "no boxes".
  if (!(boxes.dim() == 1 && TORCH_GUARD_OR_FALSE(boxes.sym_size(0).sym_eq(0)))) {
    check_rank(op, "boxes", boxes, 2, columns == 4 ? "[N, 4]" : "[N, 5]");
    check_shape(op, "boxes", boxes, {boxes.sym_size(0), columns});
  }
  const c10::SymInt count = boxes.sym_size(0);
  TORCH_CHECK_VALUE(count.maybe_as_int().value_or(0) <= kMostNmsCandidates, op, ": boxes must have at most ",
                    kMostNmsCandidates, " rows, got ", count);
  check_coordinates(op, "boxes", boxes);
  check_shape(op, "scores", scores, {count});
  check_floating(op, "scores", scores);
  check_same_device(op, "scores", scores, "boxes", boxes);
  if (idxs && idxs->defined()) {
    check_shape(op, "idxs", *idxs, {count});
    if (idxs->scalar_type() != at::kBool) check_coordinates(op, "idxs", *idxs);
    check_same_device(op, "idxs", *idxs, "boxes", boxes);
  }
  if (max_output) {
    MYLIB_CHECK_SIZES(max_output->sym_ge(0), op, ": max_output must be None or at least 0, got ", *max_output);
  }
  return parse_overlap_mode(op, mode);
}

namespace ops {

at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
               std::optional<c10::SymInt> max_output, std::string_view mode) {
  static const auto op = find_operator<decltype(nms)>("mylib::nms");
  return op.call(boxes, scores, iou_threshold, std::move(max_output), mode);
}

at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& idxs, double iou_threshold,
                       std::optional<c10::SymInt> max_output, std::string_view mode) {
  static const auto op = find_operator<decltype(batched_nms)>("mylib::batched_nms");
  return op.call(boxes, scores, idxs, iou_threshold, std::move(max_output), mode);
}

namespace {

// A size that depends on data can only be made in Python, so the shape rules are there and call this for the checks.
void check_for_shape_rule(std::string op, const at::Tensor& boxes, bool rotated, const at::Tensor& scores,
                          const std::optional<at::Tensor>& idxs, std::optional<c10::SymInt> max_output,
                          std::string_view mode) {
  checks::check_nms(op.c_str(), boxes, rotated ? 5 : 4, scores, idxs, max_output, mode);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("nms(Tensor boxes, Tensor scores, float iou_threshold, SymInt? max_output=None, str mode='iou') -> Tensor",
        {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  m.def(
      "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold, SymInt? max_output=None, str "
      "mode='iou') -> Tensor",
      {at::Tag::dynamic_output_shape, at::Tag::pt2_compliant_tag});
  m.def(
      "_check_nms(str op, Tensor boxes, bool rotated, Tensor scores, Tensor? idxs, SymInt? max_output, str mode='iou') "
      "-> ()",
      check_for_shape_rule);
}

}  // namespace ops
}  // namespace mylib
