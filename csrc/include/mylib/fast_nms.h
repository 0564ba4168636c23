#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "api.h"

namespace mylib::ops {

// As `nms`, but any better box suppresses, kept or not. Boxes are [N, 4] as xyxy, or [N, 5] as (cx, cy, w, h, degrees).
// `metric` is "iou" or, for 5 columns, "probiou".
MYLIB_API at::Tensor fast_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                              const std::optional<at::Tensor>& idxs = std::nullopt,
                              std::optional<c10::SymInt> max_output = std::nullopt, std::string_view metric = "iou");

}  // namespace mylib::ops
