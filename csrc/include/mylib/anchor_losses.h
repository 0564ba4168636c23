// YOLO's losses. Each takes an assigner's [B, A] `matches`, which are indices of true boxes or -1, and returns the
// [B, A] losses of the anchors. With [A] `strides`, an anchor predicts in units of its stride.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "api.h"

namespace mylib::ops {

// The binary cross-entropy of [B, A, C] logits. An anchor's target is its weight in its true box's class, and else 0.
MYLIB_API at::Tensor anchor_class_loss(const at::Tensor& logits, const at::Tensor& labels, const at::Tensor& matches,
                                       const at::Tensor& weights,
                                       const std::optional<at::Tensor>& class_weights = std::nullopt);

// The weight times 1 less the complete IoU of [B, A, 4] boxes, or 1 less the ProbIoU of [B, A, 5] rotated ones.
MYLIB_API at::Tensor anchor_box_loss(const at::Tensor& boxes, const at::Tensor& truth, const at::Tensor& matches,
                                     const at::Tensor& weights, const std::optional<at::Tensor>& strides = std::nullopt,
                                     double variance_floor = 0.0);

// The weight times the distribution focal loss of [B, A, 4, R] logits over the distances from [A, 2] points to the
// sides.
MYLIB_API at::Tensor anchor_distribution_loss(const at::Tensor& logits, const at::Tensor& points,
                                              const at::Tensor& truth, const at::Tensor& matches,
                                              const at::Tensor& weights,
                                              const std::optional<at::Tensor>& strides = std::nullopt);

// The cross-entropy of [B, A, C] coefficients times [B, C, h, w] prototypes inside the true box, over its area. The
// [B, G] `instances` are rows of [N, h, w] `masks` or, with `overlap`, numbers in [B, h, w] maps.
MYLIB_API at::Tensor anchor_mask_loss(const at::Tensor& prototypes, const at::Tensor& coefficients,
                                      const at::Tensor& truth, const at::Tensor& matches, const at::Tensor& masks,
                                      const at::Tensor& instances, bool overlap = false);

}  // namespace mylib::ops
