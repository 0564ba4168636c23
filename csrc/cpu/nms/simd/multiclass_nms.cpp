#include "cpu/nms/simd/multiclass_nms.h"

#include "cpu/boxes/simd/box_lanes.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kGroup = 32;

template <typename T, typename Stored>
C10_ALWAYS_INLINE uint32_t lanes_above(const Stored* values, int64_t count, T threshold, bool or_nan) {
  uint32_t above = 0;
  int64_t lane = 0;
  for (; lane + kLanes<T> <= count; lane += kLanes<T>) {
    const Vec<T> scores = load_as<T>(values + lane), limit(threshold);
    above |= (or_nan ? static_cast<uint32_t>((scores <= limit).zero_mask()) : true_lanes(scores > limit)) << lane;
  }
  for (; lane < count; ++lane) {
    const T score = static_cast<T>(values[lane]);
    above |= uint32_t{or_nan ? !(score <= threshold) : score > threshold} << lane;
  }
  return above;
}

}  // namespace

template <Isa isa, typename T>
int64_t ScoreFilterKernels<isa, T>::find_above(const ScoreRows& rows, T threshold, bool or_nan, uint32_t* found) {
  int64_t size = 0;
  with_stored_type<T>(rows.dtype, [&](auto stored) {
    const int64_t length = rows.length, step = rows.value_step;
    for (int64_t row = 0; row < rows.count; ++row) {
      const auto* values = static_cast<const decltype(stored)*>(rows.data) + row * rows.stride;
      for (int64_t i = 0; i < length; i += kGroup) {
        uint32_t above = i + kGroup <= length ? lanes_above(values + i, kGroup, threshold, or_nan)
                                              : lanes_above(values + i, length - i, threshold, or_nan);
        const int64_t first = row * rows.row_step + i * step;
        // Most groups have no score above or one, and a branch between those two could not be predicted.
        const bool any = above != 0;
        above |= uint32_t{!any};
        found[size] = static_cast<uint32_t>(first + pop_lane(above) * step);
        size += any;
        while (above) found[size++] = static_cast<uint32_t>(first + pop_lane(above) * step);
      }
    }
  });
  return size;
}

template struct ScoreFilterKernels<kIsa, float>;
template struct ScoreFilterKernels<kIsa, double>;

}  // namespace mylib::cpu
