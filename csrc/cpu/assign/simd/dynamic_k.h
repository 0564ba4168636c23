#pragma once

#include <cstdint>

#include "common/dynamic_k.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

// Some anchors of one image, with each of their numbers in a row of its own. Rows are padded to whole vectors.
template <typename T>
struct AnchorColumns {
  enum Row { kX, kY, kStrideX, kStrideY, kX1, kY1, kX2, kY2, kBackgroundCost, kRows };
  static constexpr int64_t kWidestVector = 16;

  int64_t count, padded;
  const int64_t* anchors;
  const T* rows;
};

template <Isa, typename T>
struct DynamicKKernels {
  // Writes the background cost, or kNoCandidate, of the `count` anchors of an image from `first` on.
  static void survey(const DynamicK<T>& problem, int64_t image, int64_t first, int64_t count, T* backgrounds);

  // Writes the IoU and the cost of each anchor with the object, up to a whole vector.
  static void measure(const DynamicK<T>& problem, int64_t object, const AnchorColumns<T>& anchors, T* ious, T* costs);
};

}  // namespace mylib::cpu
