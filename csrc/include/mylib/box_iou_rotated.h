#pragma once

#include <ATen/core/Tensor.h>

#include "api.h"

namespace mylib::ops {

// The [N, M] IoUs of [N, 5] and [M, 5] boxes (cx, cy, w, h, degrees counter-clockwise) or, `paired`, the [N] IoUs of
// each row with its counterpart.
MYLIB_API at::Tensor box_iou_rotated(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired = false);

}  // namespace mylib::ops
