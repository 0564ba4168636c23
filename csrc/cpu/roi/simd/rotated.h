#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <vector>

#include "cpu/base/isa.h"
#include "cpu/roi/frame.h"

namespace mylib::cpu {

// Some rows of the bins of one rotated box, in all channels.
template <typename G>
struct RotatedTask {
  roi::RotatedGrid<G> grid;
  RoiFrame frame;
  roi::Span bin_rows;
  roi::Span band;  // the rows of the gradient that `spread` may add to

  void* image;  // features of type `dtype`, or their dense gradient of the compute type
  int64_t channels, channel_stride, row_stride, column_stride;

  c10::ScalarType dtype;
  void* pooled;  // the box's contiguous result, or its gradient
};

// A thread's scratch.
template <typename T, typename G>
struct RotatedScratch {
  std::vector<G> positions;      // of the samples along the box's width, in increasing order
  std::vector<int32_t> columns;  // of bins, for each of those
  std::vector<T> values;         // of one row of bins, with adjacent channels
};

template <Isa, typename T, typename G>
struct RotatedRoiKernels {
  static void pool(const RotatedTask<G>& task, RotatedScratch<T, G>& scratch);
  static void spread(const RotatedTask<G>& task, RotatedScratch<T, G>& scratch);
};

}  // namespace mylib::cpu
