#include "mylib/multiclass_nms.h"

#include <ATen/OpMathType.h>
#include <torch/library.h>

#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib {

void checks::check_multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, const c10::SymInt& max_output) {
  constexpr const char* op = "multiclass_nms";
  check_rank(op, "scores", scores, 3, "[B, N, C]");
  const c10::SymInt images = scores.sym_size(0), count = scores.sym_size(1), classes = scores.sym_size(2);
  if (boxes.dim() == 4) {
    check_shape(op, "boxes", boxes, {images, count, classes, 4});
  } else {
    check_rank(op, "boxes", boxes, 3, "[B, N, 4] or [B, N, C, 4]");
    check_shape(op, "boxes", boxes, {images, count, 4});
  }
  check_coordinates(op, "boxes", boxes);
  check_floating(op, "scores", scores);
  check_same_device(op, "scores", scores, "boxes", boxes);
  TORCH_CHECK_VALUE(
      count.maybe_as_int().value_or(0) <= kMostNmsCandidates / std::max<int64_t>(1, classes.maybe_as_int().value_or(0)),
      op, ": scores must have at most ", kMostNmsCandidates, " values an image, got ", scores.sym_sizes());
  MYLIB_CHECK_SIZES(max_output.sym_ge(0), op, ": max_output must be at least 0, got ", max_output);
  TORCH_CHECK_VALUE(max_output.maybe_as_int().value_or(0) <= kMostPaddedOutputs, op, ": max_output must be at most ",
                    kMostPaddedOutputs, ", got ", max_output);
}

namespace ops {

using FiveTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

FiveTensors multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                           double score_threshold, c10::SymInt max_output) {
  static const auto op = find_operator<decltype(multiclass_nms)>("mylib::multiclass_nms");
  return op.call(boxes, scores, iou_threshold, score_threshold, std::move(max_output));
}

at::Tensor detail::multiclass_nms_backward(const at::Tensor& grad, const at::Tensor& rows, c10::SymInt row_count) {
  static const auto op = find_operator<decltype(multiclass_nms_backward)>("mylib::_multiclass_nms_backward");
  return op.call(grad, rows, std::move(row_count));
}

namespace {

FiveTensors multiclass_nms_meta(const at::Tensor& boxes, const at::Tensor& scores, double /*iou_threshold*/,
                                double /*score_threshold*/, c10::SymInt max_output) {
  checks::check_multiclass_nms(boxes, scores, max_output);
  return Detections(boxes, scores, max_output).as_tuple();
}

auto offset_nms_meta(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
                     c10::SymInt max_output, double /*class_step*/) {
  const FiveTensors detections = multiclass_nms_meta(boxes, scores, iou_threshold, score_threshold, max_output);
  return std::tuple_cat(detections, std::make_tuple(scores.new_empty_symint({scores.sym_size(0)}, at::kLong)));
}

// Written in ATen operators, which serve every device, Meta included.
at::Tensor scatter_detections(const at::Tensor& grad, const at::Tensor& rows, c10::SymInt row_count) {
  constexpr const char* op = "_multiclass_nms_backward";
  checks::check_rank(op, "grad", grad, 3, "[B, K, D]");
  checks::check_floating(op, "grad", grad);
  checks::check_shape(op, "rows", rows, grad.sym_sizes().slice(0, 2));
  checks::check_same_device(op, "rows", rows, "grad", grad);
  TORCH_CHECK_TYPE(rows.scalar_type() == at::kLong, op, ": rows must be int64, got ", rows.scalar_type());
  const int64_t known_count = row_count.maybe_as_int().value_or(0);
  TORCH_CHECK_VALUE(known_count >= 0 && known_count <= checks::kMostNmsCandidates, op, ": row_count must be from 0 to ",
                    checks::kMostNmsCandidates, ", got ", row_count);
  if (rows.is_cpu() && rows.numel() > 0) {  // on a GPU, the scatter asserts this without a wait
    const int64_t last = rows.max().item<int64_t>();
    TORCH_CHECK_INDEX(last < known_count, op, ": rows must be below row_count, ", known_count, ", got ", last);
  }

  const at::Tensor wide = grad.to(at::toOpMathType(grad.scalar_type()));
  // Padding goes to a spare row in front, so that not even a NaN in its gradient reaches a real one.
  const at::Tensor targets = rows.clamp_min(-1).add(1).unsqueeze(2).expand_symint(grad.sym_sizes());
  const at::Tensor zeros = wide.new_zeros_symint({grad.sym_size(0), row_count + 1, grad.sym_size(2)});
  const at::Tensor sums = zeros.scatter_add_(1, targets, wide).slice(1, 1);
  return sums.to(grad.scalar_type(), /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "multiclass_nms(Tensor boxes, Tensor scores, float iou_threshold, float score_threshold, SymInt max_output) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  // The switch's, for YOLO's heads. The last result counts each image's candidates.
  m.def(
      "_offset_nms(Tensor boxes, Tensor scores, float iou_threshold, float score_threshold, SymInt max_output, "
      "float class_step) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  m.def("_multiclass_nms_backward(Tensor grad, Tensor rows, SymInt row_count) -> Tensor", {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("multiclass_nms", TORCH_FN(multiclass_nms_meta));
  m.impl("_offset_nms", TORCH_FN(offset_nms_meta));
}

TORCH_LIBRARY_IMPL(mylib, CompositeExplicitAutograd, m) {
  m.impl("_multiclass_nms_backward", TORCH_FN(scatter_detections));
}

}  // namespace ops
}  // namespace mylib
