#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "api.h"

namespace mylib::ops {

// Indices of the [N, 4] xyxy boxes that no better kept box overlaps by more than `iou_threshold`, best first. `mode`
// divides the intersection by the union ("iou"), by the kept box's area ("iof") or by the smaller area ("ios").
MYLIB_API at::Tensor nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                         std::optional<c10::SymInt> max_output = std::nullopt, std::string_view mode = "iou");

// As `nms`, but a box suppresses only boxes with its own value in `idxs`.
MYLIB_API at::Tensor batched_nms(const at::Tensor& boxes, const at::Tensor& scores, const at::Tensor& idxs,
                                 double iou_threshold, std::optional<c10::SymInt> max_output = std::nullopt,
                                 std::string_view mode = "iou");

}  // namespace mylib::ops
