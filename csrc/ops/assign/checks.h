#pragma once

#include <ATen/core/Tensor.h>

namespace mylib::checks {

// Returns the dtype of the IoUs, which is also what kernels compute in.
at::ScalarType check_match_boxes(const at::Tensor& truth, const at::Tensor& anchors, double high_threshold,
                                 double low_threshold);

}  // namespace mylib::checks
