#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "api.h"

namespace mylib::ops {

// The [N, M] IoUs of [N, 5] and [M, 5] boxes (cx, cy, w, h, degrees counter-clockwise) or, `paired`, the [N] IoUs of
// each row with its counterpart. `mode` is as in `box_iou`.
MYLIB_API at::Tensor box_iou_rotated(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired = false,
                                     std::string_view mode = "iou");

}  // namespace mylib::ops
