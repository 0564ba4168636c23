// nms, batched_nms, nms_rotated and multiclass_nms, which share one selection, and fast_nms.
#include "cuda/nms/nms.h"

#include <torch/library.h>

#include "cuda/base/host.h"
#include "cuda/boxes/rotated_boxes.h"
#include "cuda/nms/fast_nms.h"
#include "cuda/nms/order.h"
#include "cuda/nms/ranking.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cuda {
namespace {

ShapeKind upright_kind(const at::Tensor& boxes) {
  return boxes.scalar_type() == at::kDouble ? ShapeKind::kDoubleBox : ShapeKind::kFloatBox;
}

// The order of the scores above the threshold in each of `lists`, and how many those are.
std::tuple<at::Tensor, at::Tensor> best_above(Stream stream, const NmsLists& lists, const at::Tensor& scores,
                                              double threshold) {
  const at::Tensor values = in_compute_type(scores);
  const at::Tensor order = values.new_empty({lists.lists, lists.length}, at::kLong);
  const at::Tensor counts = values.new_zeros({lists.lists}, at::kInt);
  const Ranking ranking{lists.lists,
                        lists.length,
                        values.const_data_ptr(),
                        values.scalar_type() == at::kDouble,
                        score_threshold_as(scores.scalar_type(), threshold),
                        order.mutable_data_ptr<int64_t>(),
                        static_cast<uint32_t*>(counts.mutable_data_ptr())};
  const at::Tensor workspace = values.new_empty({ranking_workspace_bytes(ranking)}, at::kByte);
  launch_ranking(stream, ranking, workspace.mutable_data_ptr());
  return {order, counts};
}

// Fills the `kept` and `counts` of `lists`.
void select_in_order(Stream stream, NmsLists lists, const at::Tensor& order, const at::Tensor& ranked = {}) {
  lists.order = order.const_data_ptr<int64_t>();
  lists.ranked = ranked.defined() ? static_cast<const uint32_t*>(ranked.const_data_ptr()) : nullptr;
  const at::Tensor workspace = order.new_empty({nms_workspace_bytes(lists)}, at::kByte);
  launch_nms(stream, lists, workspace.mutable_data_ptr());
}

void drop_all_overlapped(Stream stream, NmsLists list, const at::Tensor& order, bool by_probiou) {
  list.order = order.const_data_ptr<int64_t>();
  const at::Tensor dropped = order.new_zeros({list.length}, at::kInt);
  launch_drop_overlapped(stream, list, by_probiou, dropped.mutable_data_ptr<int32_t>());
  const at::Tensor places = dropped.eq(0).cumsum(0);
  launch_keep_undropped(stream, list, dropped.const_data_ptr<int32_t>(), places.const_data_ptr<int64_t>());
}

// The arguments are checked already.
at::Tensor select_boxes(const at::Tensor& boxes, NmsMetric metric, const at::Tensor& scores,
                        const std::optional<at::Tensor>& idxs, double iou_threshold, std::optional<int64_t> max_output,
                        bool dropped_boxes_suppress = false) {
  const bool rotated = metric == NmsMetric::kRotatedIou;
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
  const at::Tensor order = best_first(guard.stream(), scores);
  if (dropped_boxes_suppress) {
    drop_all_overlapped(guard.stream(), lists, order, metric == NmsMetric::kProbIou);
  } else {
    select_in_order(guard.stream(), lists, order);
  }
  return kept.resize_({guard.read_back(lists.counts)});
}

at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
               std::optional<int64_t> max_output) {
  checks::check_nms("nms", boxes, 4, scores, std::nullopt, max_output);
  return select_boxes(boxes, NmsMetric::kIou, scores, std::nullopt, iou_threshold, max_output);
}

at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& idxs, double iou_threshold,
                       std::optional<int64_t> max_output) {
  checks::check_nms("batched_nms", boxes, 4, scores, idxs, max_output);
  return select_boxes(boxes, NmsMetric::kIou, scores, idxs, iou_threshold, max_output);
}

at::Tensor nms_rotated(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                       const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output) {
  checks::check_nms("nms_rotated", boxes, 5, scores, idxs, max_output);
  return select_boxes(boxes, NmsMetric::kRotatedIou, scores, idxs, iou_threshold, max_output);
}

at::Tensor fast_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                    const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output, std::string_view metric) {
  const NmsMetric kind = checks::check_fast_nms(boxes, scores, idxs, max_output, metric);
  return select_boxes(boxes, kind, scores, idxs, iou_threshold, max_output, /*dropped_boxes_suppress=*/true);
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
    const auto [order, ranked] = best_above(guard.stream(), lists, dense_scores, score_threshold);
    select_in_order(guard.stream(), lists, order, ranked);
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
  m.impl("fast_nms", TORCH_FN(fast_nms));
  m.impl("multiclass_nms", TORCH_FN(multiclass_nms));
}

}  // namespace mylib::cuda
