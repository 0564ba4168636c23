// masks_to_boxes, mask_iou, mask_nms and connected_components.
#include <torch/library.h>

#include "cuda/base/host.h"
#include "cuda/masks/binary_overlap.h"
#include "cuda/masks/components.h"
#include "cuda/nms/order.h"
#include "ops/masks/binary_checks.h"
#include "ops/nms/arguments.h"

namespace mylib::cuda {
namespace {

// Contiguous masks of a byte a pixel.
class ByteMasks {
 public:
  explicit ByteMasks(const at::Tensor& masks)
      : bytes_((masks.scalar_type() == at::kByte ? masks : masks.to(at::kBool)).contiguous()) {}

  const uint8_t* data() const { return static_cast<const uint8_t*>(bytes_.const_data_ptr()); }

 private:
  at::Tensor bytes_;
};

class BitMasks {
 public:
  BitMasks(Stream stream, const at::Tensor& masks) {
    const int64_t count = masks.size(0), pixels = masks.size(1) * masks.size(2);
    words_ = masks.new_empty({count, ceil_div<int64_t>(pixels, kWarpSize)}, at::kInt);
    summaries_ = masks.new_empty({count, sizeof(MaskSummary)}, at::kByte);
    launch_pack_masks(stream, ByteMasks(masks).data(), pixels, view());
  }

  PackedMasks view() const {
    return {words_.size(0), words_.size(1), static_cast<uint32_t*>(words_.mutable_data_ptr()),
            static_cast<MaskSummary*>(summaries_.mutable_data_ptr())};
  }

 private:
  at::Tensor words_, summaries_;
};

at::Tensor masks_to_boxes(const at::Tensor& masks) {
  checks::check_masks_to_boxes(masks);
  const DeviceGuard guard(masks);
  const at::Tensor boxes = masks.new_empty({masks.size(0), 4}, at::kFloat);
  if (masks.numel() == 0) return boxes.zero_();
  const at::Tensor reaches = boxes.new_zeros(boxes.sizes(), at::kLong);
  launch_masks_to_boxes(guard.stream(), ByteMasks(masks).data(), masks.size(0), masks.size(1), masks.size(2),
                        reaches.mutable_data_ptr<int64_t>(), boxes.mutable_data_ptr<float>());
  return boxes;
}

at::Tensor mask_iou(const at::Tensor& masks1, const at::Tensor& masks2, std::string_view mode_name) {
  const OverlapMode mode = checks::check_mask_iou(masks1, masks2, mode_name);
  const DeviceGuard guard(masks1);
  const at::Tensor overlaps = masks1.new_empty({masks1.size(0), masks2.size(0)}, at::kFloat);
  if (overlaps.numel() == 0) return overlaps;
  const BitMasks first(guard.stream(), masks1),
      second = masks1.is_same(masks2) ? first : BitMasks(guard.stream(), masks2);
  launch_mask_iou(guard.stream(), first.view(), second.view(), mode, overlaps.mutable_data_ptr<float>());
  return overlaps;
}

at::Tensor mask_nms(const at::Tensor& masks, const at::Tensor& scores, double iou_threshold,
                    const std::optional<at::Tensor>& idxs, std::string_view mode_name) {
  const OverlapMode mode = checks::check_mask_nms(masks, scores, idxs, mode_name);
  const DeviceGuard guard(masks);
  const int64_t count = masks.size(0);
  const at::Tensor kept = masks.new_empty({count}, at::kLong);
  if (count == 0) return kept;
  const BitMasks bits(guard.stream(), masks);
  const at::Tensor order = best_first(guard.stream(), scores), labels = class_labels(idxs);
  const at::Tensor dropped = kept.new_zeros({count}, at::kBool), kept_count = kept.new_zeros({1});
  const at::Tensor suppresses = dropped.new_empty({std::min(count, kMasksPerRound), count});
  launch_mask_nms(guard.stream(), {bits.view(), order.const_data_ptr<int64_t>(), labels_or_null(labels), mode,
                                   iou_threshold, dropped.mutable_data_ptr<bool>(), suppresses.mutable_data_ptr<bool>(),
                                   kept.mutable_data_ptr<int64_t>(), kept_count.mutable_data_ptr<int64_t>()});
  return kept.resize_({guard.read_back(kept_count.const_data_ptr<int64_t>())});
}

std::tuple<at::Tensor, at::Tensor> connected_components(const at::Tensor& masks, int64_t connectivity) {
  checks::check_connected_components(masks, connectivity);
  const DeviceGuard guard(masks);
  const at::Tensor labels = masks.new_empty(masks.sizes(), at::kInt), areas = labels.new_empty(masks.sizes());
  if (masks.numel() == 0) return {labels, areas};
  const ByteMasks bytes(masks);
  const at::Tensor numbers = labels.new_empty({masks.size(0), masks.size(1) * masks.size(2)});
  const at::Tensor sizes = labels.new_zeros(masks.sizes());
  const Labelling labelling{masks.size(0),
                            static_cast<int32_t>(masks.size(1)),
                            static_cast<int32_t>(masks.size(2)),
                            connectivity == 8,
                            bytes.data(),
                            numbers.mutable_data_ptr<int32_t>(),
                            static_cast<uint32_t*>(sizes.mutable_data_ptr()),
                            labels.mutable_data_ptr<int32_t>(),
                            areas.mutable_data_ptr<int32_t>()};
  launch_find_roots(guard.stream(), labelling);
  numbers.cumsum_(1);
  launch_write_components(guard.stream(), labelling);
  return {labels, areas};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("masks_to_boxes", TORCH_FN(masks_to_boxes));
  m.impl("mask_iou", TORCH_FN(mask_iou));
  m.impl("mask_nms", TORCH_FN(mask_nms));
  m.impl("connected_components", TORCH_FN(connected_components));
}

}  // namespace mylib::cuda
