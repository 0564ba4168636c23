#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "api.h"

namespace mylib::ops {

// The best `max_output` detections of each image, from boxes [B, N, 4] or [B, N, C, 4] and scores [B, N, C], as
// (boxes, scores, labels, indices, counts). They are padded with zeros, and with -1 for labels and indices.
MYLIB_API std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor> multiclass_nms(
    const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold, double score_threshold,
    c10::SymInt max_output);

namespace detail {

// Sums each detection's `grad` [B, K, D] into row `rows[b, k]` of a [B, row_count, D] tensor; a negative row is
// padding.
at::Tensor multiclass_nms_backward(const at::Tensor& grad, const at::Tensor& rows, c10::SymInt row_count);

}  // namespace detail
}  // namespace mylib::ops
