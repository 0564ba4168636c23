// The size of the cells of the grid that NMS files kept boxes in. It affects the speed only.
#pragma once

#include <cstdint>

#include "common/box_iou.h"
#include "cpu/nms/simd/nms.h"

namespace mylib::cpu {

// The cell at `position`, in cells. It never decreases with `position`, which is all that correctness needs.
template <typename T>
int32_t cell_at(T position) {
  constexpr T kLimit = 1 << 29;
  return static_cast<int32_t>(lesser(kLimit, greater(-kLimit, position)));
}

template <typename T>
struct CellSize {
  T per_x, per_y;  // cells per unit of length
  bool sparse;     // few boxes are near each other, so most will be kept
};

// Cells of `side_ratio` times a typical box, or larger ones where those would be nearly empty.
template <typename T>
CellSize<T> choose_cell_size(const Candidate<T>* candidates, int64_t count, T side_ratio);

}  // namespace mylib::cpu
