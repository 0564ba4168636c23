#include "ops/nms/checks.h"

#include <torch/library.h>

#include "cpu/base/tensors.h"
#include "cpu/nms/engine.h"
#include "ops/nms/arguments.h"

namespace mylib::cpu {
namespace {

at::Tensor select_boxes(const char* op, const at::Tensor& boxes, const at::Tensor& scores,
                        const std::optional<at::Tensor>& idxs, double iou_threshold,
                        std::optional<int64_t> max_output) {
  checks::check_nms(op, boxes, 4, scores, idxs, max_output);
  const at::Tensor rows = in_compute_type(boxes), labels = class_labels(idxs);
  return with_compute_type(rows.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    const NmsInput<T> input{static_cast<const Box<T>*>(rows.const_data_ptr()), labels_or_null(labels)};
    return kept_indices(input, scores, iou_threshold, max_output);
  });
}

at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
               std::optional<int64_t> max_output) {
  return select_boxes("nms", boxes, scores, std::nullopt, iou_threshold, max_output);
}

at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& idxs, double iou_threshold,
                       std::optional<int64_t> max_output) {
  return select_boxes("batched_nms", boxes, scores, idxs, iou_threshold, max_output);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("nms", TORCH_FN(nms));
  m.impl("batched_nms", TORCH_FN(batched_nms));
}

}  // namespace mylib::cpu
