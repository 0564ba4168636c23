#pragma once

#include <cstdint>

#include "common/rotated_iou.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// `rows` is [count, 5], of doubles if `wide` and otherwise of floats.
void launch_rotated_boxes(Stream stream, bool wide, const void* rows, int64_t count, RotatedBox* shapes);

struct RotatedIous {
  const RotatedBox *rows, *columns;
  int64_t row_count, column_count;
  bool paired;  // there is then one row of results, in which column j meets box j of `rows`
  bool wide;    // whether the results are doubles or floats
  OverlapMode mode;
  void* ious;
};

void launch_rotated_ious(Stream stream, const RotatedIous& problem);

}  // namespace mylib::cuda
