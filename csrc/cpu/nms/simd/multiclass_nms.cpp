// Few scores pass the threshold. So a first pass over a stretch of them only notes which groups of 32 hold any, at the
// speed of reading, and a second pass looks at those groups.
#include "cpu/nms/simd/multiclass_nms.h"

#include "cpu/base/simd/prefetch.h"
#include "cpu/boxes/simd/box_lanes.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kGroup = 32;
constexpr int64_t kLookAhead = 512;
constexpr int64_t kStretch = 4096;  // scores that are still in the first-level cache when some are read again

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

// Cheaper than `lanes_above` of a whole group, since only one mask leaves the vector registers.
template <bool kOrNan, typename T, typename Stored>
C10_ALWAYS_INLINE bool any_above(const Stored* values, T threshold) {
  const Vec<T> limit(threshold);
  Vec<T> joined = kOrNan ? load_as<T>(values) <= limit : load_as<T>(values) > limit;
  for (int64_t lane = kLanes<T>; lane < kGroup; lane += kLanes<T>) {
    const Vec<T> scores = load_as<T>(values + lane);
    joined = kOrNan ? joined & (scores <= limit) : joined | (scores > limit);
  }
  return kOrNan ? joined.zero_mask() != 0 : true_lanes(joined) != 0;
}

// Writes where the groups start that may hold a score above the threshold, and returns how many they are. It has no
// branch on the scores, which could not be predicted.
template <bool kOrNan, typename T, typename Stored>
int64_t find_groups(const Stored* values, int64_t length, T threshold, uint16_t* starts) {
  int64_t count = 0, start = 0;
  for (; start + kGroup <= length; start += kGroup) {
    starts[count] = static_cast<uint16_t>(start);
    prefetch(values + start, kLookAhead, kGroup);
    count += any_above<kOrNan>(values + start, threshold);
  }
  starts[count] = static_cast<uint16_t>(start);
  return count + (start < length);
}

}  // namespace

template <Isa isa, typename T>
int64_t ScoreFilterKernels<isa, T>::find_above(const ScoreRows& rows, T threshold, bool or_nan, uint32_t* found) {
  int64_t size = 0;
  with_stored_type<T>(rows.dtype, [&](auto stored) {
    const int64_t step = rows.value_step;
    uint16_t starts[kStretch / kGroup + 1];
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t begin = 0; begin < rows.length; begin += kStretch) {
        const auto* values = static_cast<const decltype(stored)*>(rows.data) + row * rows.stride + begin;
        const int64_t length = lesser(kStretch, rows.length - begin);
        const int64_t groups = or_nan ? find_groups<true>(values, length, threshold, starts)
                                      : find_groups<false>(values, length, threshold, starts);
        for (int64_t group = 0; group < groups; ++group) {
          const int64_t i = starts[group], first = row * rows.row_step + (begin + i) * step;
          uint32_t above = i + kGroup <= length ? lanes_above(values + i, kGroup, threshold, or_nan)
                                                : lanes_above(values + i, length - i, threshold, or_nan);
          while (above) found[size++] = static_cast<uint32_t>(first + pop_lane(above) * step);
        }
      }
    }
  });
  return size;
}

template struct ScoreFilterKernels<kIsa, float>;
template struct ScoreFilterKernels<kIsa, double>;

}  // namespace mylib::cpu
