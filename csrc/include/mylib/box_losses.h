// `reduction` is "none", "mean" or "sum".
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "api.h"

namespace mylib::ops {

// These three are 1 less the overlap of each [..., 4] xyxy box with its counterpart.
MYLIB_API at::Tensor generalized_box_iou_loss(const at::Tensor& boxes1, const at::Tensor& boxes2,
                                              std::string_view reduction = "none", double eps = 1e-7);

MYLIB_API at::Tensor distance_box_iou_loss(const at::Tensor& boxes1, const at::Tensor& boxes2,
                                           std::string_view reduction = "none", double eps = 1e-7);

MYLIB_API at::Tensor complete_box_iou_loss(const at::Tensor& boxes1, const at::Tensor& boxes2,
                                           std::string_view reduction = "none", double eps = 1e-7);

// 1 less the exact IoU of each [..., 5] box (cx, cy, w, h, degrees counter-clockwise) with its counterpart.
MYLIB_API at::Tensor box_iou_rotated_loss(const at::Tensor& boxes1, const at::Tensor& boxes2,
                                          std::string_view reduction = "none");

// RetinaNet's loss of logits against targets of the same shape. An `alpha` of -1 weighs both classes alike.
MYLIB_API at::Tensor sigmoid_focal_loss(const at::Tensor& inputs, const at::Tensor& targets, double alpha = 0.25,
                                        double gamma = 2, std::string_view reduction = "none");

}  // namespace mylib::ops
