#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "api.h"

namespace mylib::ops {

// roi_align of each box from the map that suits its size. `features` and `scales` go from finest to coarsest.
MYLIB_API at::Tensor multiscale_roi_align(at::TensorList features, const at::Tensor& boxes,
                                          c10::SymIntArrayRef output_size, at::ArrayRef<double> scales,
                                          int64_t sampling_ratio = -1, bool aligned = false,
                                          double canonical_scale = 224.0, int64_t canonical_level = 4);

namespace detail {

// `input_size` holds N, C, H and W of each map in turn.
std::vector<at::Tensor> _multiscale_roi_align_backward(const at::Tensor& grad, const at::Tensor& boxes,
                                                       c10::SymIntArrayRef input_size, at::IntArrayRef channels_last,
                                                       at::ArrayRef<double> scales, int64_t sampling_ratio,
                                                       bool aligned, double canonical_scale, int64_t canonical_level);

}  // namespace detail
}  // namespace mylib::ops
