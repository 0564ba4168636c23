// Runs a RoI call. Both functions reorder the placed boxes.
#pragma once

#include <ATen/core/Tensor.h>

#include "cpu/roi/boxes.h"
#include "ops/roi/call.h"

namespace mylib::cpu {

// Writes the rows of `output`, and of `argmax` if it is defined, that belong to placed boxes. Both are contiguous.
void pool_boxes(const roi::Call& call, PlacedBoxes& boxes, at::TensorList maps, const at::Tensor& output,
                const at::Tensor& argmax);

// Writes all of `map_grads`, which are dense and of the compute type, from the contiguous `grad`.
void spread_boxes(const roi::Call& call, PlacedBoxes& boxes, const at::Tensor& grad, at::TensorList map_grads);

}  // namespace mylib::cpu
