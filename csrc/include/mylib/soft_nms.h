#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "api.h"

namespace mylib::ops {

// Takes the best box, lowers the scores of those that it overlaps, and repeats while a score reaches
// `score_threshold`. `method` is "linear" or "gaussian". Returns the indices and the scores that they were taken with.
MYLIB_API std::tuple<at::Tensor, at::Tensor> soft_nms(const at::Tensor& boxes, const at::Tensor& scores,
                                                      double iou_threshold = 0.3, double sigma = 0.5,
                                                      double score_threshold = 1e-3, std::string_view method = "linear",
                                                      const std::optional<at::Tensor>& idxs = std::nullopt,
                                                      std::optional<c10::SymInt> max_output = std::nullopt);

}  // namespace mylib::ops
