// Argument checks and result shapes of the RoI operators, for every device.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/roi/call.h"

namespace mylib::roi {

// Checks a forward call and returns the shape of its result.
c10::SymDimVector check_forward(const Call& call, at::TensorList maps, const at::Tensor& boxes,
                                c10::SymIntArrayRef output_size);

void check_backward(const Call& call, const at::Tensor& grad, const at::Tensor& boxes, const MapLayouts& layouts);

// The checks of roi_pool's two private operators that take an argmax.
void check_scatter(const at::Tensor& grad, const at::Tensor& boxes, const at::Tensor& argmax, const MapLayouts& layout);
void check_gather(const at::Tensor& input, const at::Tensor& boxes, const at::Tensor& argmax);

}  // namespace mylib::roi
