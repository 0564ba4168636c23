#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "api.h"

namespace mylib::ops {

// As `nms` or, with `idxs`, as `batched_nms`, for [N, 5] boxes (cx, cy, w, h, degrees counter-clockwise).
MYLIB_API at::Tensor nms_rotated(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                                 const std::optional<at::Tensor>& idxs = std::nullopt,
                                 std::optional<c10::SymInt> max_output = std::nullopt);

}  // namespace mylib::ops
