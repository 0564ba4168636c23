#pragma once

#include <cstdint>

#include "common/rotated_iou.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

template <Isa, typename T>
struct RotatedIouKernels {
  static constexpr int64_t kMostColumns = 512;

  // Fills a tile of the IoU matrix, whose rows are `stride` apart.
  static void tile(const RotatedBox* rows, int64_t row_count, const RotatedBox* columns, int64_t column_count,
                   OverlapMode mode, T* ious, int64_t stride);
};

}  // namespace mylib::cpu
