// The rules by which an anchor is matched to a true box.
#pragma once

#include <cstdint>

#include "common/box_iou.h"

namespace mylib {

constexpr int64_t kBackground = -1, kIgnored = -2;

// Whether `value` replaces `best` in a running maximum that keeps the first of equals, and ranks NaN highest.
template <typename T>
MYLIB_HOST_DEVICE bool outranks(T value, T best) {
  return best == best && !(value <= best);
}

// With a finite area, a box has finite corners too, and its IoU with another such box is never NaN.
template <typename T>
MYLIB_HOST_DEVICE bool has_finite_area(const Box<T>& box) {
  return abs_of(area_of(box)) < static_cast<T>(INFINITY);
}

// The IoU of any two boxes. A NaN corner shows in the area, and so in the result.
template <typename T>
MYLIB_HOST_DEVICE T matching_iou(const Box<T>& truth, const Box<T>& anchor) {
  const T shared = shared_area(truth, anchor);
  return ratio(shared, area_of(truth) + area_of(anchor) - shared);
}

// Whether a true box whose highest IoU is `peak` has low-quality matches. All anchors tie for a box that overlaps none.
template <typename T>
MYLIB_HOST_DEVICE bool claims_anchors(T peak) {
  return peak > 0;
}

template <typename T>
MYLIB_HOST_DEVICE int64_t match_by_thresholds(int64_t best_truth, T iou, T high_threshold, T low_threshold) {
  return iou < low_threshold ? kBackground : iou < high_threshold ? kIgnored : best_truth;
}

}  // namespace mylib
