// Rotated boxes on an image or a mask. With so few channels, storing the taps would cost more than using them.
#pragma once

#include <ATen/core/Tensor.h>

#include "cpu/roi/boxes.h"
#include "ops/roi/call.h"

namespace mylib::cpu {

constexpr int64_t kMostDirectChannels = 4;

// As `pool_boxes` and `spread_boxes`.
void pool_rotated_directly(const roi::Call& call, const PlacedBoxes& boxes, const at::Tensor& map,
                           const at::Tensor& output);
void spread_rotated_directly(const roi::Call& call, const PlacedBoxes& boxes, const at::Tensor& grad,
                             const at::Tensor& map_grad);

}  // namespace mylib::cpu
