#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "api.h"

namespace mylib::ops {

// For each of [A, 4] anchors, the index of the best of [G, 4] true boxes, and their IoU. The index is -1 where that IoU
// is under `low_threshold` and -2 where it is under `high_threshold`, unless `allow_low_quality` is set and the anchor
// is among the best of some true box.
MYLIB_API std::tuple<at::Tensor, at::Tensor> match_boxes(const at::Tensor& truth, const at::Tensor& anchors,
                                                         double high_threshold, double low_threshold,
                                                         bool allow_low_quality = false);

}  // namespace mylib::ops
