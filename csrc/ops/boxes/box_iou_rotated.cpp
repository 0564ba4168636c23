#include "mylib/box_iou_rotated.h"

#include <torch/library.h>

#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"
#include "ops/boxes/checks.h"
#include "ops/boxes/options.h"

namespace mylib {

checks::IouOutput checks::check_box_iou_rotated(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired,
                                                std::string_view mode) {
  constexpr const char* op = "box_iou_rotated";
  check_rank(op, "boxes1", boxes1, 2, "[N, 5]");
  check_rank(op, "boxes2", boxes2, 2, "[M, 5]");
  const c10::SymInt rows = boxes1.sym_size(0), columns = boxes2.sym_size(0);
  check_shape(op, "boxes1", boxes1, {rows, 5});
  check_shape(op, "boxes2", boxes2, {paired ? rows : columns, 5});
  check_coordinates(op, "boxes1", boxes1);
  check_coordinates(op, "boxes2", boxes2);
  check_same_device(op, "boxes2", boxes2, "boxes1", boxes1);
  const auto floating = [](const at::Tensor& boxes) {
    return boxes.is_floating_point() ? boxes.scalar_type() : at::kFloat;
  };
  return {paired ? c10::SymDimVector{rows} : c10::SymDimVector{rows, columns},
          c10::promoteTypes(floating(boxes1), floating(boxes2)), parse_overlap_mode(op, mode)};
}

namespace ops {

at::Tensor box_iou_rotated(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired, std::string_view mode) {
  static const auto op = find_operator<decltype(box_iou_rotated)>("mylib::box_iou_rotated");
  return op.call(boxes1, boxes2, paired, mode);
}

namespace {

at::Tensor box_iou_rotated_meta(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired,
                                std::string_view mode) {
  const auto output = checks::check_box_iou_rotated(boxes1, boxes2, paired, mode);
  return boxes1.new_empty_symint(output.sizes, output.dtype);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("box_iou_rotated(Tensor boxes1, Tensor boxes2, bool paired=False, str mode='iou') -> Tensor",
        {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("box_iou_rotated", TORCH_FN(box_iou_rotated_meta));
}

}  // namespace ops
}  // namespace mylib
