// nms, batched_nms, nms_rotated and multiclass_nms, which share one selection.
#include "cuda/nms/nms.h"

#include <torch/library.h>

#include "cuda/base/host.h"
#include "cuda/boxes/rotated_boxes.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cuda {
namespace {

ShapeKind upright_kind(const at::Tensor& boxes) {
  return boxes.scalar_type() == at::kDouble ? ShapeKind::kDoubleBox : ShapeKind::kFloatBox;
}

// Ranks the candidates of `lists` by `scores`, and fills its `kept` and `counts`.
void rank_and_select(Stream stream, NmsLists lists, const at::Tensor& scores, std::optional<double> score_threshold) {
  const at::Tensor values = in_compute_type(scores);
  lists.wide_keys = values.scalar_type() == at::kDouble;
  const at::Tensor keys = values.new_empty({lists.lists, lists.length}, lists.wide_keys ? at::kLong : at::kInt);
  launch_score_keys(stream, lists.wide_keys, values.const_data_ptr(), keys.numel(), score_threshold.has_value(),
                    score_threshold.value_or(0), keys.mutable_data_ptr());
  const auto [sorted_keys, order] = keys.sort(/*stable=*/std::optional<bool>(true), /*dim=*/1);
  lists.sorted_keys = sorted_keys.const_data_ptr();
  lists.order = order.const_data_ptr<int64_t>();
  const at::Tensor workspace = keys.new_empty({nms_workspace_bytes(lists)}, at::kByte);
  launch_nms(stream, lists, workspace.mutable_data_ptr());
}

at::Tensor select_boxes(const char* op, const at::Tensor& boxes, bool rotated, const at::Tensor& scores,
                        const std::optional<at::Tensor>& idxs, double iou_threshold,
                        std::optional<int64_t> max_output) {
  checks::check_nms(op, boxes, rotated ? 5 : 4, scores, idxs, max_output);
  const DeviceGuard guard(boxes);
  const at::Tensor kept = boxes.new_empty({output_limit(max_output, boxes.size(0))}, at::kLong);
  if (kept.numel() == 0) return kept;
  const at::Tensor shapes = rotated ? rotated_boxes(guard.stream(), boxes) : in_compute_type(boxes);
  const at::Tensor labels = class_labels(idxs), count = kept.new_empty({1});

  NmsLists lists{};
  lists.lists = lists.candidates_per_shape = lists.classes = 1;
  lists.length = boxes.size(0);
  lists.kind = rotated ? ShapeKind::kRotatedBox : upright_kind(boxes);
  lists.shapes = shapes.const_data_ptr();
  lists.labels = labels_or_null(labels);
  lists.iou_threshold = iou_threshold;
  lists.boxes_are_double = boxes.scalar_type() == at::kDouble;
  lists.max_output = kept.numel();
  lists.kept = kept.mutable_data_ptr<int64_t>();
  lists.counts = count.mutable_data_ptr<int64_t>();
  rank_and_select(guard.stream(), lists, scores, std::nullopt);
  return kept.resize_({guard.read_back(lists.counts)});
}

at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
               std::optional<int64_t> max_output) {
  return select_boxes("nms", boxes, false, scores, std::nullopt, iou_threshold, max_output);
}

at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& idxs, double iou_threshold,
                       std::optional<int64_t> max_output) {
  return select_boxes("batched_nms", boxes, false, scores, idxs, iou_threshold, max_output);
}

at::Tensor nms_rotated(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                       const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output) {
  return select_boxes("nms_rotated", boxes, true, scores, idxs, iou_threshold, max_output);
}

auto multiclass_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
                    int64_t max_output) {
  checks::check_multiclass_nms(boxes, scores, max_output);
  const DeviceGuard guard(boxes);
  const Detections found(boxes, scores, max_output);
  const at::Tensor dense_boxes = boxes.contiguous(), dense_scores = scores.contiguous();
  const at::Tensor shapes = in_compute_type(dense_boxes);

  NmsLists lists{};
  lists.lists = scores.size(0);
  lists.length = scores.size(1) * scores.size(2);
  lists.kind = upright_kind(boxes);
  lists.shapes = shapes.const_data_ptr();
  lists.classes = static_cast<uint32_t>(scores.size(2));
  lists.candidates_per_shape = boxes.dim() == 4 ? 1 : lists.classes;
  lists.iou_threshold = iou_threshold;
  lists.max_output = std::min(max_output, lists.length);
  const at::Tensor kept = found.counts.new_empty({lists.lists, lists.max_output});
  lists.kept = kept.mutable_data_ptr<int64_t>();
  lists.counts = found.counts.mutable_data_ptr<int64_t>();
  if (kept.numel() == 0) {
    found.counts.zero_();
  } else {
    rank_and_select(guard.stream(), lists, dense_scores, score_threshold_as(scores.scalar_type(), score_threshold));
  }

  DetectionGather gather{};
  gather.boxes = static_cast<const char*>(dense_boxes.const_data_ptr());
  gather.scores = static_cast<const char*>(dense_scores.const_data_ptr());
  gather.box_bytes = 4 * boxes.element_size();
  gather.score_bytes = scores.element_size();
  gather.max_output = max_output;
  gather.kept_boxes = static_cast<char*>(found.boxes.mutable_data_ptr());
  gather.kept_scores = static_cast<char*>(found.scores.mutable_data_ptr());
  gather.labels = found.labels.mutable_data_ptr<int64_t>();
  gather.indices = found.indices.mutable_data_ptr<int64_t>();
  launch_gather_detections(guard.stream(), lists, gather);
  return found.as_tuple();
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("nms", TORCH_FN(nms));
  m.impl("batched_nms", TORCH_FN(batched_nms));
  m.impl("nms_rotated", TORCH_FN(nms_rotated));
  m.impl("multiclass_nms", TORCH_FN(multiclass_nms));
}

}  // namespace mylib::cuda
