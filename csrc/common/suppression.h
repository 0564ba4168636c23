// How much a kept box overlaps a candidate, and how near it must be to overlap it by more than a threshold.
#pragma once

#include "common/box_iou.h"

namespace mylib {

// The kept box is the "first" of OverlapMode. The result is NaN if its area is.
template <typename V>
MYLIB_HOST_DEVICE V overlap_from(V shared, V kept_area, V area, OverlapMode mode) {
  if (mode == OverlapMode::kUnion) return iou_from(shared, kept_area, area);
  return shared / (mode == OverlapMode::kFirst ? kept_area : lesser(kept_area, area));
}

// The box's area, or NaN if it can neither suppress nor be suppressed.
template <typename T>
MYLIB_HOST_DEVICE T area_in_nms(const Box<T>& box, bool threshold_is_negative) {
  return is_proper(box) || threshold_is_negative ? area_of(box) : T(NAN);
}

// If two boxes have an IoU above t >= 0, the smaller area is more than t times the larger, and on each axis they share
// more than t / (1 + t) of the sum of their sides. So their cores meet: the boxes less that fraction at each edge.
//
// In the other modes a box of any size can pass by lying in a corner of another, so a core is the whole box. It is the
// whole box too for the envelope of another shape.
template <typename T>
class Reach {
 public:
  Reach(double threshold, OverlapMode mode, bool boxes_are_envelopes)
      : area_ratio_(mode == OverlapMode::kUnion ? with_room_for_rounding(threshold) : 0),
        inset_(boxes_are_envelopes ? 0 : area_ratio_ / (1 + area_ratio_)) {}

  T area_ratio() const { return area_ratio_; }
  T core_fraction() const { return 1 - 2 * inset_; }

  MYLIB_HOST_DEVICE Box<T> core(const Box<T>& box, T area) const {
    const T inset = area < T(1e-30) ? 0 : inset_;  // near underflow, a computed IoU can be far off
    const T dx = inset * box.width(), dy = inset * box.height();
    return {box.x1 + dx, box.y1 + dy, box.x2 - dx, box.y2 - dy};
  }

 private:
  static T with_room_for_rounding(double threshold) {
    return static_cast<T>(greater(0.0, lesser(threshold, 1.0) * 0.999 - 1e-6));
  }

  T area_ratio_, inset_;
};

// Touching counts, so the answer stays true if the coordinates are rounded.
template <typename T>
MYLIB_HOST_DEVICE bool boxes_meet(const Box<T>& a, const Box<T>& b) {
  return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2);
}

}  // namespace mylib
