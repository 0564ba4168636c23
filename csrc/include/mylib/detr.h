// DETR's training, for all L layers of a decoder at once. `logits` are [L, B, Q, C] and `boxes` [L, B, Q, 4]. The true
// objects are padded: `truth` is [B, T, 4] and `labels` [B, T]. Boxes are (cx, cy, w, h).
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "api.h"

namespace mylib::ops {

// The [L, B, Q, T] cost of matching each query to each object of its image. `counts` is [B], and `class_cost` is
// "focal" or "softmax".
MYLIB_API at::Tensor detr_matching_cost(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                                        const at::Tensor& labels,
                                        const std::optional<at::Tensor>& counts = std::nullopt,
                                        std::string_view class_cost = "focal", double class_weight = 1,
                                        double l1_weight = 1, double giou_weight = 1, double alpha = 0.25,
                                        double gamma = 2, double eps = 0);

// Each layer's sums of the class loss, the L1 loss and the GIoU loss, as [L, 3]. `matches` is [L, B, T]: each object's
// query, or -1. `class_loss` is "focal", "varifocal" or "cross_entropy".
MYLIB_API at::Tensor detr_losses(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                                 const at::Tensor& labels, const at::Tensor& matches,
                                 std::string_view class_loss = "focal", double alpha = 0.25, double gamma = 2,
                                 bool detach_focus = false, double background_weight = 0.1, double eps = 0);

}  // namespace mylib::ops
