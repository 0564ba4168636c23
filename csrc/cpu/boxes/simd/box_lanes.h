// One box against a vector of boxes.
#pragma once

#include <c10/util/llvmMathExtras.h>

#include "common/box_iou.h"
#include "cpu/base/simd/vec.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// Bit i is set if lane i of a comparison's result is true.
template <typename T>
C10_ALWAYS_INLINE uint32_t true_lanes(const Vec<T>& comparison) {
  return static_cast<uint32_t>(comparison.zero_mask()) ^ ((1u << kLanes<T>)-1);
}

// Removes the lowest set bit and returns its position.
C10_ALWAYS_INLINE int pop_lane(uint32_t& lanes) {
  const int lane = static_cast<int>(c10::llvm::countTrailingZeros(lanes, c10::llvm::ZB_Undefined));
  lanes &= lanes - 1;
  return lane;
}

template <typename T>
struct BoxLanes {
  T x1[kLanes<T>], y1[kLanes<T>], x2[kLanes<T>], y2[kLanes<T>], area[kLanes<T>];

  // Lanes start out with a NaN area, and so with an IoU that exceeds nothing.
  BoxLanes() {
    for (T* row : {x1, y1, x2, y2}) Vec<T>(0).store(row);
    Vec<T>(NAN).store(area);
  }

  void set(int64_t lane, const Box<T>& box, T box_area) {
    x1[lane] = box.x1, y1[lane] = box.y1, x2[lane] = box.x2, y2[lane] = box.y2, area[lane] = box_area;
  }

  C10_ALWAYS_INLINE Vec<T> shared_area(const Box<T>& box) const {
    using V = Vec<T>;
    return mylib::shared_area<V>({V::loadu(x1), V::loadu(y1), V::loadu(x2), V::loadu(y2)},
                                 {V(box.x1), V(box.y1), V(box.x2), V(box.y2)});
  }

  C10_ALWAYS_INLINE Vec<T> iou(const Vec<T>& shared, T box_area) const {
    return iou_from(shared, Vec<T>::loadu(area), Vec<T>(box_area));
  }
};

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
