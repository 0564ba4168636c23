// Reads rows of a map, takes them to the result's width, and keeps the last few.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "cpu/base/scratch.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/vec.h"
#include "cpu/masks/simd/route.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

template <typename T>
constexpr int64_t vectors_for(int64_t count) {
  return (count + kLanes<T> - 1) / kLanes<T>;
}

// Zeroed, since lanes that nobody uses are still computed, and a denormal in them would be slow.
template <typename T>
Scratch<T> zeroed_scratch(int64_t count) {
  Scratch<T> scratch(count);
  std::fill_n(scratch.data(), count, T(0));
  return scratch;
}

// How far past the end of a row the kernels may load.
template <typename T>
constexpr int64_t kRowSlack = 2 * kLanes<T>;

template <typename T>
C10_NOINLINE void copy_row(const StoredMaps& maps, int64_t offset, int64_t count, T* target) {
  with_stored_type<T>(maps.dtype, [&](auto stored) {
    const auto* source = static_cast<const decltype(stored)*>(maps.data) + offset;
    const int64_t stride = maps.column_stride;
    if (stride == 1) return convert_row<T>(target, source, count);
    for (int64_t x = 0; x < count; ++x) target[x] = static_cast<T>(source[x * stride]);
  });
}

template <typename T>
C10_ALWAYS_INLINE bool is_readable_in_place(const StoredMaps& maps, int64_t offset, int64_t count) {
  return maps.dtype == c10::CppTypeToScalarType<T>::value && maps.column_stride == 1 && offset + count <= maps.reach;
}

// `count` pixels of a row as adjacent values with slack after them: in place if they are that already, or in `buffer`.
template <typename T>
C10_ALWAYS_INLINE const T* read_row(const StoredMaps& maps, int64_t offset, int64_t count, T* buffer) {
  if (is_readable_in_place<T>(maps, offset, count + kRowSlack<T>)) return static_cast<const T*>(maps.data) + offset;
  copy_row(maps, offset, count, buffer);
  return buffer;
}

C10_ALWAYS_INLINE void prefetch_row(const StoredMaps& maps, int64_t offset, int64_t count) {
  constexpr int64_t kLastLine = 63;  // a row need not start where a cache line does
  if (maps.column_stride != 1) return;
  prefetch(static_cast<const char*>(maps.data), offset * maps.element_size, count * maps.element_size + kLastLine);
}

template <typename T>
C10_ALWAYS_INLINE bool any_lane(const Vec<T>& mask) {
  return (mask & Vec<T>(1)).zero_mask() != (1 << kLanes<T>)-1;
}

template <typename T>
C10_NOINLINE void tame_row(const T* row, int64_t count, T* target) {
#pragma omp simd
  for (int64_t x = 0; x < count; ++x) target[x] = tamed(row[x]);
}

// `row` with its values `tamed`: itself if that changes none, or else `buffer`, in which it may lie already.
template <typename T>
C10_ALWAYS_INLINE const T* tamed_row(const T* row, int64_t count, T* buffer) {
  Vec<T> largest(0);
  for (int64_t x = 0; x < count; x += kLanes<T>) largest = greater(largest, Vec<T>::loadu(row + x).abs());
  if (C10_LIKELY(!any_lane<T>(largest > Vec<T>(kLargestTame<T>)))) return row;
  tame_row(row, count, buffer);
  return buffer;
}

// Calls `body(count)` with a count of taps, from 2 to 4, as a constant.
template <typename Body>
C10_ALWAYS_INLINE void with_tap_count(int count, Body&& body) {
  if (count == 2) return body(std::integral_constant<int, 2>{});
  if (count == 3) return body(std::integral_constant<int, 3>{});
  body(std::integral_constant<int, 4>{});
}

// Lane i of the result is near[offsets[i]], where the offsets lie within kVectors vectors.
#if defined(CPU_CAPABILITY_AVX512)
template <typename T>
constexpr bool kCanPick = std::is_same_v<T, float>;

template <int kVectors>
C10_ALWAYS_INLINE Vec<float> pick(const float* near, const int32_t* offsets) {
  const Vec<float> low = Vec<float>::loadu(near), high = kVectors == 1 ? low : Vec<float>::loadu(near + 16);
  using namespace at::vec;  // where a CPU without AVX-512 finds the emulated intrinsic
  return _mm512_mask_permutex2var_ps(low, 0xffff, Vec<int32_t>::loadu(offsets), high);
}
#elif defined(CPU_CAPABILITY_AVX2)
template <typename T>
constexpr bool kCanPick = true;

template <int kVectors>
C10_ALWAYS_INLINE __m256 pick_words(const float* near, __m256i where) {
  const __m256 low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(near), where);
  if constexpr (kVectors == 1) return low;
  const __m256 high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(near + 8), where);
  return _mm256_blendv_ps(low, high, _mm256_castsi256_ps(_mm256_slli_epi32(where, 28)));
}

template <int kVectors>
C10_ALWAYS_INLINE Vec<float> pick(const float* near, const int32_t* offsets) {
  return pick_words<kVectors>(near, Vec<int32_t>::loadu(offsets));
}

// A double is the words 2 * offset and 2 * offset + 1.
template <int kVectors>
C10_ALWAYS_INLINE Vec<double> pick(const double* near, const int32_t* offsets) {
  const __m256i wide = _mm256_cvtepu32_epi64(_mm_loadu_si128(reinterpret_cast<const __m128i*>(offsets)));
  const __m256i where = _mm256_slli_epi64(wide, 1) | _mm256_slli_epi64(wide, 33) | _mm256_set1_epi64x(int64_t{1} << 32);
  return _mm256_castps_pd(pick_words<kVectors>(reinterpret_cast<const float*>(near), where));
}
#elif defined(__aarch64__)
template <typename T>
constexpr bool kCanPick = std::is_same_v<T, float> && kLanes<float> == 4;

template <int kVectors>
C10_ALWAYS_INLINE Vec<float> pick(const float* near, const int32_t* offsets) {
  const uint8x16_t bytes = vreinterpretq_u8_s32(vmlaq_n_s32(vdupq_n_s32(0x03020100), vld1q_s32(offsets), 0x04040404));
  const auto load = [&](int i) { return vreinterpretq_u8_f32(vld1q_f32(near + 4 * i)); };
  if constexpr (kVectors == 1) return vreinterpretq_f32_u8(vqtbl1q_u8(load(0), bytes));
  return vreinterpretq_f32_u8(vqtbl2q_u8(uint8x16x2_t{{load(0), load(1)}}, bytes));
}
#else
template <typename T>
constexpr bool kCanPick = false;

template <int kVectors>
Vec<float> pick(const float* near, const int32_t* offsets);
#endif

// The taps of a row of the result, in blocks of one vector. Unless the map shrinks to less than about half, all that a
// block reads lies within one or two vectors, so a tap is a permutation and no gather.
template <typename T>
class ColumnBlocks {
  static constexpr int64_t L = kLanes<T>;

 public:
  void assign(const Taps<T>* columns, int64_t count) {
    taps_ = 2;
    for (int64_t x = 0; x < count; ++x) taps_ = std::max(taps_, columns[x].count);
    spans_.resize(vectors_for<T>(count));
    lanes_.resize(spans_.size() * taps_);
    widest_ = 0;
    for (int64_t block = 0; block * L < count; ++block) {
      const PixelSpan span = spans_[block] =
          joined(reach(columns[block * L]), reach(columns[std::min(block * L + L, count) - 1]));
      widest_ = std::max(widest_, span.end - span.first);
      for (int64_t lane = 0; lane < L; ++lane) {
        const Taps<T> taps = columns[std::min(block * L + lane, count - 1)].padded(taps_);
        for (int k = 0; k < taps_; ++k) {
          lanes_[block * taps_ + k].offsets[lane] = taps.pixel[k] - span.first;
          lanes_[block * taps_ + k].weights[lane] = taps.weight[k];
        }
      }
    }
  }

  // The map's pixels that the blocks [first, end) read.
  PixelSpan source(int64_t first, int64_t end) const { return joined(spans_[first], spans_[end - 1]); }

  // The blocks that read any of the map's `pixels`.
  PixelSpan reading(PixelSpan pixels) const {
    int32_t first = 0, end = spans_.size();
    while (first < end && spans_[first].end <= pixels.first) ++first;
    while (first < end && spans_[end - 1].first >= pixels.end) --end;
    return {first, end};
  }

  // `row` starts at the first pixel of source(first, end). The blocks go to `target`, `stride` values apart.
  C10_ALWAYS_INLINE void widen(const T* row, int64_t first, int64_t end, T* target, int64_t stride) const {
    with_tap_count(taps_, [&](auto taps) {
      if constexpr (kCanPick<T>) {
        if (widest_ <= L) return widen_by<taps(), 1>(row, first, end, target, stride);
        if (widest_ <= 2 * L) return widen_by<taps(), 2>(row, first, end, target, stride);
      }
      widen_by<taps(), 0>(row, first, end, target, stride);
    });
  }

 private:
  struct alignas(sizeof(Vec<T>)) TapLanes {
    T weights[L];
    int32_t offsets[L];
  };

  static PixelSpan reach(const Taps<T>& taps) { return {taps.pixel[0], taps.pixel[taps.count - 1] + 1}; }
  static PixelSpan joined(PixelSpan a, PixelSpan b) { return {std::min(a.first, b.first), std::max(a.end, b.end)}; }

  template <int kTaps, int kVectors>
  C10_NOINLINE void widen_by(const T* row, int64_t first, int64_t end, T* target, int64_t stride) const {
    const int32_t origin = source(first, end).first;
    const PixelSpan* spans = spans_.data();
    const TapLanes* taps = lanes_.data() + first * kTaps;
    for (int64_t block = first; block < end; ++block, taps += kTaps, target += stride) {
      const T* near = row + (spans[block].first - origin);
      if constexpr (kVectors > 0) {
        const auto term = [&](int k) { return Vec<T>::loadu(taps[k].weights) * pick<kVectors>(near, taps[k].offsets); };
        Vec<T> sum = term(0);
        for (int k = 1; k < kTaps; ++k) sum = sum + term(k);
        sum.store(target);
      } else {
        for (int64_t lane = 0; lane < L; ++lane) {
          T sum = taps[0].weights[lane] * near[taps[0].offsets[lane]];
          for (int k = 1; k < kTaps; ++k) sum += taps[k].weights[lane] * near[taps[k].offsets[lane]];
          target[lane] = sum;
        }
      }
    }
  }

  int32_t taps_ = 0, widest_ = 0;
  std::vector<PixelSpan> spans_;
  std::vector<TapLanes> lanes_;
};

// The widened rows that a row of the result reads. Taps move one way through a map, so a row that is dropped is not
// wanted again.
template <typename T>
class RecentRows {
 public:
  RecentRows(T* slots, int64_t slot_size) : slots_(slots), slot_size_(slot_size) {}

  // Points `rows` at the taps' rows, and calls `widen(y, target)` for each one that is new.
  template <typename Widen>
  C10_ALWAYS_INLINE void fetch(const Taps<T>& taps, const T* (&rows)[kMaxTaps], Widen&& widen) {
    const auto is_wanted = [&](int32_t y) { return std::count(taps.pixel, taps.pixel + taps.count, y) > 0; };
    for (int k = 0; k < taps.count; ++k) {
      int slot = 0;
      while (slot < kMaxTaps && held_[slot] != taps.pixel[k]) ++slot;
      if (slot == kMaxTaps) {
        for (slot = 0; is_wanted(held_[slot]);) ++slot;
        widen(held_[slot] = taps.pixel[k], slots_ + slot * slot_size_);
      }
      rows[k] = slots_ + slot * slot_size_;
    }
  }

 private:
  T* slots_;
  int64_t slot_size_;
  int32_t held_[kMaxTaps] = {-1, -1, -1, -1};
};

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
