#pragma once

#include <ATen/core/Tensor.h>

#include "cuda/boxes/box_iou_rotated.h"

namespace mylib::cuda {

// The bytes of a RotatedBox for each row of an [N, 5] tensor of any dtype and strides.
inline at::Tensor rotated_boxes(Stream stream, const at::Tensor& boxes) {
  const bool wide = boxes.scalar_type() != at::kFloat;
  const at::Tensor rows = (wide ? boxes.to(at::kDouble) : boxes).contiguous();
  at::Tensor shapes = rows.new_empty({rows.size(0), sizeof(RotatedBox)}, at::kByte);
  launch_rotated_boxes(stream, wide, rows.const_data_ptr(), rows.size(0),
                       static_cast<RotatedBox*>(shapes.mutable_data_ptr()));
  return shapes;
}

}  // namespace mylib::cuda
