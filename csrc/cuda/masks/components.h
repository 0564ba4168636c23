#pragma once

#include <cstdint>

#include "cuda/base/types.h"

namespace mylib::cuda {

// All arrays are contiguous [count, height, width]. A component's root is its first pixel.
struct Labelling {
  int64_t count;
  int32_t height, width;
  bool corners_touch;
  const uint8_t* masks;

  int32_t* numbers;  // scratch
  uint32_t* sizes;   // scratch that holds zeros
  int32_t *labels, *areas;
};

// Leaves in `numbers` a 1 at each root and 0 elsewhere, and in `sizes` the area at each root.
void launch_find_roots(Stream stream, const Labelling& labelling);

// Writes the results, once `numbers` holds its running sums within each mask.
void launch_write_components(Stream stream, const Labelling& labelling);

}  // namespace mylib::cuda
