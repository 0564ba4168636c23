#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "api.h"

namespace mylib::ops {

// Indices of the [N, 4] xyxy boxes that no better kept box overlaps by more than `iou_threshold`, best first.
MYLIB_API at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                         std::optional<c10::SymInt> max_output = std::nullopt);

// As `nms`, but a box suppresses only boxes with its own value in `idxs`.
MYLIB_API at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& idxs,
                                 double iou_threshold, std::optional<c10::SymInt> max_output = std::nullopt);

}  // namespace mylib::ops
