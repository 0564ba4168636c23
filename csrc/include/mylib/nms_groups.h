#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "api.h"

namespace mylib::ops {

// For each of the [N, 4] xyxy or [N, 5] rotated boxes, the index of the best kept box that suppresses it in NMS, or its
// own index if it is kept. `mode` is that of `nms`.
MYLIB_API at::Tensor nms_groups(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                                const std::optional<at::Tensor>& idxs = std::nullopt, std::string_view mode = "iou");

}  // namespace mylib::ops
