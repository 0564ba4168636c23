#pragma once

#include <cstdint>

#include "common/box_iou.h"

namespace mylib::cpu {

template <typename T>
struct IndexedBox {
  Box<T> box;
  uint32_t index;
};

// Reorders proper boxes as the leaves of a k-d tree on their four coordinates: every aligned run whose length is a
// power of two, from `leaf_size` up, holds boxes of like position and size. Splits are by rank, so outliers do no harm.
template <typename T>
void sort_into_kd_order(IndexedBox<T>* boxes, int64_t count, int64_t leaf_size);

}  // namespace mylib::cpu
