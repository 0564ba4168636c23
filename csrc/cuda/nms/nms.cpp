// nms, batched_nms, nms_rotated, nms_groups and multiclass_nms, which share one selection, and fast_nms.
#include "cuda/nms/nms.h"

#include <torch/library.h>

#include "cuda/base/host.h"
#include "cuda/boxes/rotated_boxes.h"
#include "cuda/nms/fast_nms.h"
#include "cuda/nms/order.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cuda {
namespace {

ShapeKind upright_kind(const at::Tensor& boxes) {
  return boxes.scalar_type() == at::kDouble ? ShapeKind::kDoubleBox : ShapeKind::kFloatBox;
}

// Whether one block a list will do. The rotated IoU is too much work for it, and so is a long list whose output never
// fills. A list of pairs of box and class only looks long: a score threshold leaves few of them.
bool is_short_output(const NmsLists& lists) {
  const int64_t longest = lists.classes == 1 ? 128 : 1024;
  return lists.order && !lists.leaders && lists.kind != ShapeKind::kRotatedBox && lists.max_output <= longest;
}

// Fills the results of `lists`.
void select_greedily(Stream stream, const NmsLists& lists, const at::Tensor& beside) {
  const bool is_short = is_short_output(lists);
  const int64_t bytes = is_short ? short_output_workspace_bytes(lists) : chunks_workspace_bytes(lists);
  const at::Tensor workspace = beside.new_empty({bytes}, at::kByte);
  (is_short ? launch_short_output : launch_chunks)(stream, lists, workspace.mutable_data_ptr());
}

// A call that selects from one list of boxes. Its arguments are checked already.
class OneList {
 public:
  OneList(const at::Tensor& boxes, NmsMetric metric, OverlapMode mode, const at::Tensor& scores,
          const std::optional<at::Tensor>& idxs, double iou_threshold, std::optional<int64_t> max_output)
      : guard_(boxes),
        metric_(metric),
        scores_(scores),
        labels_(class_labels(idxs)),
        kept_(boxes.new_empty({output_limit(max_output, boxes.size(0))}, at::kLong)),
        count_(kept_.new_empty({1})) {
    if (kept_.numel() == 0) return;
    const bool rotated = metric == NmsMetric::kRotatedIou;
    shapes_ = rotated ? rotated_boxes(guard_.stream(), boxes) : in_compute_type(boxes);
    list_.lists = list_.candidates_per_shape = list_.classes = 1;
    list_.length = boxes.size(0);
    list_.kind = rotated ? ShapeKind::kRotatedBox : upright_kind(boxes);
    list_.shapes = shapes_.const_data_ptr();
    list_.labels = labels_or_null(labels_);
    list_.iou_threshold = iou_threshold;
    list_.mode = mode;
    list_.boxes_are_double = boxes.scalar_type() == at::kDouble;
    list_.max_output = kept_.numel();
    list_.kept = kept_.mutable_data_ptr<int64_t>();
    list_.counts = count_.mutable_data_ptr<int64_t>();
  }

  at::Tensor kept_by_greedy_nms() {
    if (kept_.numel() == 0) return kept_;
    select();
    return kept_.resize_({guard_.read_back(list_.counts)});
  }

  at::Tensor leaders() {
    const at::Tensor leaders = kept_.new_empty(kept_.sizes());
    list_.leaders = leaders.mutable_data_ptr<int64_t>();
    if (leaders.numel() > 0) select();
    return leaders;
  }

  at::Tensor kept_by_fast_nms() {
    if (kept_.numel() == 0) return kept_;
    const at::Tensor order = best_first(guard_.stream(), scores_), dropped = order.new_zeros({list_.length}, at::kInt);
    list_.order = order.const_data_ptr<int64_t>();
    launch_drop_overlapped(guard_.stream(), list_, metric_ == NmsMetric::kProbIou, dropped.mutable_data_ptr<int32_t>());
    const at::Tensor places = dropped.eq(0).cumsum(0);
    launch_keep_undropped(guard_.stream(), list_, dropped.const_data_ptr<int32_t>(), places.const_data_ptr<int64_t>());
    return kept_.resize_({guard_.read_back(list_.counts)});
  }

 private:
  void select() {
    const at::Tensor scores = in_compute_type(scores_);
    at::Tensor order;
    if (list_.length <= kMostUnranked && scores.scalar_type() == at::kFloat) {
      list_.scores = scores.const_data_ptr<float>();
    } else {
      order = best_first(guard_.stream(), scores);
      list_.order = order.const_data_ptr<int64_t>();
    }
    select_greedily(guard_.stream(), list_, kept_);
  }

  DeviceGuard guard_;
  NmsMetric metric_;
  at::Tensor scores_, labels_, kept_, count_, shapes_;
  NmsLists list_{};
};

at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
               std::optional<int64_t> max_output, std::string_view mode_name) {
  const OverlapMode mode = checks::check_nms("nms", boxes, 4, scores, std::nullopt, max_output, mode_name);
  return OneList(boxes, NmsMetric::kIou, mode, scores, std::nullopt, iou_threshold, max_output).kept_by_greedy_nms();
}

at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& idxs, double iou_threshold,
                       std::optional<int64_t> max_output, std::string_view mode_name) {
  const OverlapMode mode = checks::check_nms("batched_nms", boxes, 4, scores, idxs, max_output, mode_name);
  return OneList(boxes, NmsMetric::kIou, mode, scores, idxs, iou_threshold, max_output).kept_by_greedy_nms();
}

at::Tensor nms_rotated(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                       const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output) {
  const OverlapMode mode = checks::check_nms("nms_rotated", boxes, 5, scores, idxs, max_output);
  return OneList(boxes, NmsMetric::kRotatedIou, mode, scores, idxs, iou_threshold, max_output).kept_by_greedy_nms();
}

at::Tensor nms_groups(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                      const std::optional<at::Tensor>& idxs, std::string_view mode_name) {
  const OverlapMode mode = checks::check_nms_groups(boxes, scores, idxs, mode_name);
  const NmsMetric metric = are_rotated(boxes) ? NmsMetric::kRotatedIou : NmsMetric::kIou;
  return OneList(boxes, metric, mode, scores, idxs, iou_threshold, std::nullopt).leaders();
}

at::Tensor fast_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                    const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output, std::string_view metric) {
  const NmsMetric kind = checks::check_fast_nms(boxes, scores, idxs, max_output, metric);
  return OneList(boxes, kind, OverlapMode::kUnion, scores, idxs, iou_threshold, max_output).kept_by_fast_nms();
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
  lists.mode = OverlapMode::kUnion;
  lists.max_output = std::min(max_output, lists.length);
  const at::Tensor kept = found.counts.new_empty({lists.lists, lists.max_output});
  lists.kept = kept.mutable_data_ptr<int64_t>();
  lists.counts = found.counts.mutable_data_ptr<int64_t>();
  if (kept.numel() == 0) {
    found.counts.zero_();
  } else {
    const at::Tensor ranked = kept.new_zeros({lists.lists}, at::kInt);
    const Ranking above{lists.lists, lists.length, static_cast<uint32_t*>(ranked.mutable_data_ptr()),
                        score_threshold_as(scores.scalar_type(), score_threshold)};
    const at::Tensor order = ranked_order(guard.stream(), above, dense_scores);
    lists.order = order.const_data_ptr<int64_t>();
    lists.ranked = above.counts;
    select_greedily(guard.stream(), lists, kept);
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
  m.impl("nms_groups", TORCH_FN(nms_groups));
  m.impl("fast_nms", TORCH_FN(fast_nms));
  m.impl("multiclass_nms", TORCH_FN(multiclass_nms));
}

}  // namespace mylib::cuda
