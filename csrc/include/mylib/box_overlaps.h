// Each function gives the [..., N, M] overlaps of [..., N, 4] and [..., M, 4] boxes or, `paired`, the [..., N] overlaps
// of each row with its counterpart. Leading dimensions broadcast. Results are float32, or float64 if a box is.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "api.h"

namespace mylib::ops {

// `fmt` is "xyxy", "xywh" or "cxcywh". `mode` divides the intersection by the union ("iou"), by the first's area
// ("iof") or by the smaller area ("ios").
MYLIB_API at::Tensor box_iou(const at::Tensor& boxes1, const at::Tensor& boxes2, std::string_view fmt = "xyxy",
                             bool paired = false, std::string_view mode = "iou");

MYLIB_API at::Tensor generalized_box_iou(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired = false);

MYLIB_API at::Tensor distance_box_iou(const at::Tensor& boxes1, const at::Tensor& boxes2, double eps = 1e-7,
                                      bool paired = false);

MYLIB_API at::Tensor complete_box_iou(const at::Tensor& boxes1, const at::Tensor& boxes2, double eps = 1e-7,
                                      bool paired = false);

// The boxes have 5 columns, (cx, cy, w, h, degrees counter-clockwise), and are compared as Gaussians.
MYLIB_API at::Tensor box_probiou(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired = false,
                                 double eps = 0, double variance_floor = 0);

}  // namespace mylib::ops
