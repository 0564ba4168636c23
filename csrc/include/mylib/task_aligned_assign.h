#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

#include "api.h"

namespace mylib::ops {

// TOOD's assignment. Anchors at [A, 2] points predict [B, A, C] scores and [B, A, 4] boxes, or [B, A, 5] rotated ones.
// The true boxes are [B, G, 4] or [B, G, 5], with [B, G] labels; `valid` is false for padding. Returns each anchor's
// true box, or -1, and its weight, both [B, A].
MYLIB_API std::tuple<at::Tensor, at::Tensor> task_aligned_assign(
    const at::Tensor& scores, const at::Tensor& boxes, const at::Tensor& points, const at::Tensor& truth,
    const at::Tensor& labels, const std::optional<at::Tensor>& valid = std::nullopt, int64_t topk = 13,
    double alpha = 1.0, double beta = 6.0, double min_side = 0.0, std::optional<int64_t> final_topk = std::nullopt,
    double eps = 1e-9, std::optional<double> small_side = std::nullopt, bool ties_as_topk = false);

}  // namespace mylib::ops
