// The overlap of two binary masks, from counts of pixels.
#pragma once

#include <cstdint>

#include "common/box_iou.h"

namespace mylib {

// It never falls as `shared` grows.
MYLIB_HOST_DEVICE float mask_overlap(int64_t shared, int64_t first_area, int64_t second_area, OverlapMode mode) {
  const int64_t whole = mode == OverlapMode::kUnion   ? first_area + second_area - shared
                        : mode == OverlapMode::kFirst ? first_area
                                                      : lesser(first_area, second_area);
  return static_cast<float>(static_cast<double>(shared) / static_cast<double>(greater<int64_t>(whole, 1)));
}

}  // namespace mylib
