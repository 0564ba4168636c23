#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>

#include "common/rotated_iou.h"
#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"

namespace mylib::cpu {

// The rows of an [N, 5] tensor of any dtype and strides, each with its sine and cosine.
inline Scratch<RotatedBox> rotated_boxes(const at::Tensor& boxes) {
  constexpr int64_t kBoxesPerTask = 1024;
  const at::Tensor wide = boxes.to(at::kDouble).contiguous();
  const double* rows = wide.const_data_ptr<double>();
  const int64_t count = wide.size(0);
  Scratch<RotatedBox> shapes(count);
  parallel_tasks(ceil_div(count, kBoxesPerTask), [&](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * kBoxesPerTask);
    for (int64_t i = task * kBoxesPerTask; i < end; ++i) shapes[i] = rotated_box(rows + 5 * i);
  });
  return shapes;
}

}  // namespace mylib::cpu
