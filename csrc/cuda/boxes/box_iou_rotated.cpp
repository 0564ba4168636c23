#include "ops/boxes/checks.h"

#include <torch/library.h>

#include "cuda/base/host.h"
#include "cuda/boxes/rotated_boxes.h"

namespace mylib::cuda {
namespace {

at::Tensor box_iou_rotated(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired, std::string_view mode) {
  const auto output = checks::check_box_iou_rotated(boxes1, boxes2, paired, mode);
  const DeviceGuard guard(boxes1);
  const at::Tensor ious = boxes1.new_empty_symint(output.sizes, output.compute_type());
  const at::Tensor rows = rotated_boxes(guard.stream(), boxes1), columns = rotated_boxes(guard.stream(), boxes2);
  RotatedIous problem{};
  problem.rows = static_cast<const RotatedBox*>(rows.const_data_ptr());
  problem.columns = static_cast<const RotatedBox*>(columns.const_data_ptr());
  problem.row_count = paired ? 1 : boxes1.size(0);
  problem.column_count = boxes2.size(0);
  problem.paired = paired;
  problem.mode = output.mode;
  problem.wide = output.dtype == at::kDouble;
  problem.ious = ious.mutable_data_ptr();
  launch_rotated_ious(guard.stream(), problem);
  return ious.to(output.dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("box_iou_rotated", TORCH_FN(box_iou_rotated));
}

}  // namespace mylib::cuda
