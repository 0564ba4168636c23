// The operators that select from one list of boxes. Rotated boxes go through the indices of upright ones by their
// envelopes, and only the pairs that those cannot rule out are measured.
#include <torch/library.h>

#include "common/rotated_formulas.h"
#include "cpu/base/tensors.h"
#include "cpu/boxes/rotated_boxes.h"
#include "cpu/nms/engine.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cpu {
namespace {

enum class Task { kGreedy, kFast, kGroups };

// A call's arguments, checked, but for the boxes.
struct Selection {
  const at::Tensor& scores;
  const std::optional<at::Tensor>& idxs;
  double iou_threshold;
  std::optional<int64_t> max_output;
  OverlapMode mode = OverlapMode::kUnion;
  Task task = Task::kGreedy;

  // `bound` is an IoU that the input's boxes exceed whenever their shapes overlap.
  template <typename T>
  at::Tensor among(NmsInput<T> input, double bound) const {
    const at::Tensor labels = class_labels(idxs);
    input.labels = labels_or_null(labels);
    input.dropped_boxes_suppress = task == Task::kFast;
    input.mode = mode;
    if (task == Task::kGroups) return leader_indices(input, scores, bound);
    return kept_indices(input, scores, bound, max_output);
  }

  at::Tensor by_iou(const at::Tensor& boxes) const {
    const at::Tensor rows = in_compute_type(boxes);
    return with_compute_type(rows.scalar_type(), [&](auto zero) {
      using T = decltype(zero);
      return among(NmsInput<T>{static_cast<const Box<T>*>(rows.const_data_ptr())}, iou_threshold);
    });
  }

  at::Tensor by_rotated_iou(const at::Tensor& boxes) const {
    const int64_t count = boxes.size(0);
    const Scratch<RotatedBox> shapes = rotated_boxes(boxes);
    const Scratch<Box<double>> envelopes(count);
    const Scratch<double> areas(count);
    for (int64_t i = 0; i < count; ++i) {
      envelopes[i] = envelope_of(shapes[i]);
      // An empty box has an IoU of 0, which only a negative threshold is below. Any positive area then lets it through.
      areas[i] = shapes[i].area != 0 ? shapes[i].area : iou_threshold < 0 ? 1 : NAN;
    }
    const bool boxes_are_double = boxes.scalar_type() == at::kDouble;
    const auto overlap = [&](uint32_t kept, uint32_t candidate) {
      return rounded_iou(rotated_iou(shapes[kept], shapes[candidate], mode), boxes_are_double) > iou_threshold;
    };
    return among(NmsInput<double>{envelopes.data(), nullptr, areas.data(), overlap}, iou_threshold);
  }

  template <typename T>
  at::Tensor by_probiou(const T* rows, int64_t count) const {
    const ProbIou probiou{};
    const bool all_meet = iou_threshold < 0;
    const double reach = ProbIou::reach_for(iou_threshold);
    const Scratch<ProbIou::Shape<T>> shapes(count);
    const Scratch<Box<double>> envelopes(count);
    const Scratch<double> areas(count);
    for (int64_t i = 0; i < count; ++i) {
      shapes[i] = probiou.shape_of(rows + i * ProbIou::kColumns);
      envelopes[i] = all_meet ? Box<double>{0, 0, 1, 1} : ProbIou::envelope_of(shapes[i], reach);
      areas[i] = is_proper(envelopes[i]) ? area_of(envelopes[i]) : NAN;
    }
    const auto overlap = [&](uint32_t better, uint32_t worse) {
      return probiou(shapes[better], shapes[worse]) > iou_threshold;
    };
    return among(NmsInput<double>{envelopes.data(), nullptr, areas.data(), overlap}, iou_threshold < 1 ? 0 : 1);
  }
};

at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
               std::optional<int64_t> max_output, std::string_view mode_name) {
  const OverlapMode mode = checks::check_nms("nms", boxes, 4, scores, std::nullopt, max_output, mode_name);
  return Selection{scores, std::nullopt, iou_threshold, max_output, mode}.by_iou(boxes);
}

at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& idxs, double iou_threshold,
                       std::optional<int64_t> max_output, std::string_view mode_name) {
  const OverlapMode mode = checks::check_nms("batched_nms", boxes, 4, scores, idxs, max_output, mode_name);
  return Selection{scores, idxs, iou_threshold, max_output, mode}.by_iou(boxes);
}

at::Tensor nms_rotated(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                       const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output) {
  checks::check_nms("nms_rotated", boxes, 5, scores, idxs, max_output);
  return Selection{scores, idxs, iou_threshold, max_output}.by_rotated_iou(boxes);
}

at::Tensor nms_groups(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                      const std::optional<at::Tensor>& idxs, std::string_view mode_name) {
  const OverlapMode mode = checks::check_nms_groups(boxes, scores, idxs, mode_name);
  const Selection selection{scores, idxs, iou_threshold, std::nullopt, mode, Task::kGroups};
  return are_rotated(boxes) ? selection.by_rotated_iou(boxes) : selection.by_iou(boxes);
}

at::Tensor fast_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                    const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output, std::string_view metric) {
  const NmsMetric kind = checks::check_fast_nms(boxes, scores, idxs, max_output, metric);
  const Selection selection{scores, idxs, iou_threshold, max_output, OverlapMode::kUnion, Task::kFast};
  if (kind == NmsMetric::kIou) return selection.by_iou(boxes);
  if (kind == NmsMetric::kRotatedIou) return selection.by_rotated_iou(boxes);
  const at::Tensor rows = in_compute_type(boxes);
  return with_compute_type(rows.scalar_type(), [&](auto zero) {
    return selection.by_probiou(rows.const_data_ptr<decltype(zero)>(), rows.size(0));
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("nms", TORCH_FN(nms));
  m.impl("batched_nms", TORCH_FN(batched_nms));
  m.impl("nms_rotated", TORCH_FN(nms_rotated));
  m.impl("nms_groups", TORCH_FN(nms_groups));
  m.impl("fast_nms", TORCH_FN(fast_nms));
}

}  // namespace mylib::cpu
