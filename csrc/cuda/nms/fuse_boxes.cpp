#include "cuda/nms/fuse_boxes.h"

#include <torch/library.h>

#include "cuda/base/tensors.h"
#include "cuda/nms/order.h"
#include "ops/nms/checks.h"
#include "ops/nms/fusion.h"

namespace mylib::cuda {
namespace {

std::tuple<at::Tensor, at::Tensor, at::Tensor> fuse_boxes(const at::Tensor& boxes, const at::Tensor& scores,
                                                          double iou_threshold, const std::optional<at::Tensor>& idxs,
                                                          int64_t models) {
  checks::check_fuse_boxes(boxes, scores, idxs, models);
  const DeviceGuard guard(boxes);
  const FusionRows rows(boxes, scores);
  const int64_t count = scores.numel();
  if (count == 0) return rows.results(boxes.new_empty({0}, at::kLong), boxes, scores, idxs);
  const at::Tensor order = best_first(guard.stream(), scores), labels = class_labels(idxs);
  const at::Tensor fused_count = order.new_zeros({1}, at::kInt);
  const DeviceArray<FusionSlot> slots(boxes, count);
  const Fusion fusion{count,
                      order.const_data_ptr<int64_t>(),
                      labels_or_null(labels),
                      iou_threshold,
                      models,
                      static_cast<Box<double>*>(rows.boxes.mutable_data_ptr()),
                      rows.scores.mutable_data_ptr<double>(),
                      slots.data(),
                      static_cast<uint32_t*>(fused_count.mutable_data_ptr())};
  launch_fusion(guard.stream(), fusion);
  const at::Tensor fused_first = best_first(guard.stream(), rows.scores);
  return rows.results(fused_first.narrow(0, 0, guard.read_back(fusion.fused_count)), boxes, scores, idxs);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("fuse_boxes", TORCH_FN(fuse_boxes));
}

}  // namespace mylib::cuda
