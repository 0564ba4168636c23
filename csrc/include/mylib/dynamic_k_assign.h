#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "api.h"

namespace mylib::ops {

// The assignment of YOLOX (`rule` "simota", on probabilities) or of RTMDet ("rtmdet", on logits). Anchors at [A, 2]
// points, with [A] or [A, 2] strides, predict [B, A, C] scores and [B, A, 4] boxes. The true boxes are [B, G, 4], with
// [B, G] labels; `valid` is false for padding. Returns each anchor's true box, or -1, and their IoU, both [B, A].
MYLIB_API std::tuple<at::Tensor, at::Tensor> dynamic_k_assign(
    const at::Tensor& scores, const at::Tensor& boxes, const at::Tensor& points, const at::Tensor& strides,
    const at::Tensor& truth, const at::Tensor& labels, const std::optional<at::Tensor>& valid = std::nullopt,
    std::string_view rule = "simota", int64_t topk = 10, double radius = 2.5, double iou_weight = 3.0,
    double class_weight = 1.0, const std::optional<at::Tensor>& centres = std::nullopt);

}  // namespace mylib::ops
