// Rotated boxes go through the indices of upright ones by their envelopes. Only the pairs that those cannot rule out
// get the exact IoU.
#include <torch/library.h>

#include "cpu/boxes/rotated_boxes.h"
#include "cpu/nms/engine.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cpu {
namespace {

at::Tensor nms_rotated(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                       const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output) {
  checks::check_nms("nms_rotated", boxes, 5, scores, idxs, max_output);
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
    return rounded_iou(rotated_iou(shapes[kept], shapes[candidate]), boxes_are_double) > iou_threshold;
  };
  const at::Tensor labels = class_labels(idxs);
  const NmsInput<double> input{envelopes.data(), labels_or_null(labels), areas.data(), overlap};
  return kept_indices(input, scores, iou_threshold, max_output);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("nms_rotated", TORCH_FN(nms_rotated));
}

}  // namespace mylib::cpu
