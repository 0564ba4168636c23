#include "ops/boxes/checks.h"

#include <torch/library.h>

#include "cpu/base/tensors.h"
#include "cpu/boxes/rotated_boxes.h"
#include "cpu/boxes/simd/box_iou_rotated.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kRowsPerTask = 128;

template <typename T>
void fill_pairs(const RotatedBox* first, const RotatedBox* second, int64_t count, OverlapMode mode, T* ious) {
  parallel_tasks(ceil_div(count, kRowsPerTask), [&](int64_t task) {
    const int64_t end = std::min(count, (task + 1) * kRowsPerTask);
    for (int64_t i = task * kRowsPerTask; i < end; ++i)
      ious[i] = static_cast<T>(rotated_iou(first[i], second[i], mode));
  });
}

template <typename Kernels, typename T>
void fill_matrix(const RotatedBox* rows, int64_t row_count, const RotatedBox* columns, int64_t column_count,
                 OverlapMode mode, T* ious) {
  const int64_t row_tiles = ceil_div(row_count, kRowsPerTask);
  // Rows run fastest, so that threads fault different pages in.
  parallel_tasks(row_tiles * ceil_div(column_count, Kernels::kMostColumns), [&](int64_t task) {
    const int64_t row = task % row_tiles * kRowsPerTask, column = task / row_tiles * Kernels::kMostColumns;
    Kernels::tile(rows + row, std::min(kRowsPerTask, row_count - row), columns + column,
                  std::min(Kernels::kMostColumns, column_count - column), mode, ious + row * column_count + column,
                  column_count);
  });
}

at::Tensor box_iou_rotated(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired, std::string_view mode) {
  const auto output = checks::check_box_iou_rotated(boxes1, boxes2, paired, mode);
  const at::Tensor ious = empty_output(C10_AS_INTARRAYREF_SLOW(output.sizes), output.compute_type());
  const Scratch<RotatedBox> first = rotated_boxes(boxes1), second = rotated_boxes(boxes2);
  with_compute_type(output.dtype, [&](auto zero) {
    using T = decltype(zero);
    T* values = ious.mutable_data_ptr<T>();
    if (paired) return fill_pairs(first.data(), second.data(), boxes1.size(0), output.mode, values);
    with_isa([&](auto isa) {
      fill_matrix<RotatedIouKernels<isa(), T>>(first.data(), boxes1.size(0), second.data(), boxes2.size(0), output.mode,
                                               values);
    });
  });
  return ious.to(output.dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("box_iou_rotated", TORCH_FN(box_iou_rotated));
}

}  // namespace mylib::cpu
