#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "api.h"

namespace mylib::ops {

// Weighted boxes fusion of the [N, 4] xyxy boxes that `models` detectors found. Returns the fused boxes, their scores
// and their classes, best first.
MYLIB_API std::tuple<at::Tensor, at::Tensor, at::Tensor> fuse_boxes(
    const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
    const std::optional<at::Tensor>& idxs = std::nullopt, int64_t models = 1);

}  // namespace mylib::ops
