// In a scene most pairs are far apart. Vectors of upright envelopes find the others, and only those are clipped.
#include "cpu/simd/box_iou_rotated.h"

#include <algorithm>

#include "cpu/simd/box_lanes.h"

namespace mylib::cpu {

template <Isa isa, typename T>
void RotatedIouKernels<isa, T>::tile(const RotatedBox* rows, int64_t row_count, const RotatedBox* columns,
                                     int64_t column_count, T* ious, int64_t stride) {
  constexpr int64_t kWidth = kLanes<double>;
  // A box that is not finite has to reach every pair, to make its IoU NaN.
  constexpr Box<double> kEverywhere{-INFINITY, -INFINITY, INFINITY, INFINITY};
  BoxLanes<double> envelopes[kMostColumns / kWidth];
  for (int64_t j = 0; j < column_count; ++j) {
    envelopes[j / kWidth].set(j % kWidth, columns[j].area >= 0 ? envelope_of(columns[j]) : kEverywhere, 0);
  }
  for (int64_t i = 0; i < row_count; ++i, ious += stride) {
    const RotatedBox& box = rows[i];
    if (!(box.area > 0)) {
      for (int64_t j = 0; j < column_count; ++j) ious[j] = static_cast<T>(rotated_iou(box, columns[j]));
      continue;
    }
    std::fill_n(ious, column_count, T(0));
    const Box<double> envelope = envelope_of(box);
    for (int64_t first = 0; first < column_count; first += 32) {
      uint32_t near = 0;
      for (int64_t lane = 0; lane < 32; lane += kWidth) {
        near |= true_lanes(envelopes[(first + lane) / kWidth].shared_area(envelope) > Vec<double>(0)) << lane;
      }
      while (near) {
        const int64_t j = first + pop_lane(near);
        ious[j] = static_cast<T>(rotated_iou(box, columns[j]));
      }
    }
  }
}

template struct RotatedIouKernels<kIsa, float>;
template struct RotatedIouKernels<kIsa, double>;

}  // namespace mylib::cpu
