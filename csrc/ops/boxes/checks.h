#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "common/box_iou.h"

namespace mylib::checks {

struct IouOutput {
  c10::SymDimVector sizes;
  at::ScalarType dtype;
  OverlapMode mode;

  // Kernels write this type; a half type is rounded from it.
  at::ScalarType compute_type() const { return dtype == at::kDouble ? at::kDouble : at::kFloat; }
};

IouOutput check_box_iou_rotated(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired, std::string_view mode);

}  // namespace mylib::checks
