// How the taps of a bin combine, and the loops over taps that all RoI kernels are made of.
//
// A reducer's `add` takes in values read from the features; `merge` takes in a partial result that it stored earlier.
#pragma once

#include <c10/util/bit_cast.h>

#include <cstring>

#include "cpu/base/simd/transpose.h"
#include "cpu/base/simd/vec.h"
#include "cpu/roi/simd/kernels.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// The pixels of a bin: each tapped column of each tapped row. A rotated bin is one row, in which columns run on.
template <typename T>
struct BinTaps {
  Items<Tap<T>> rows, columns;
  uint32_t width;

  int64_t size() const { return rows.size() * columns.size(); }

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each(Visit&& visit) const {
    for (const Tap<T> y : rows) {
      for (const Tap<T> x : columns) visit(Tap<T>{y.index * width + x.index, y.weight * x.weight});
    }
  }
};

template <typename T>
struct Sum {
  using State = Vec<T>;
  static constexpr int kParts = 1;

  State start(bool) const { return State(0); }
  void add(State& sum, Vec<T> values, Tap<T> tap) const { sum = fmadd(values, Vec<T>(tap.weight), sum); }
  void merge(State& sum, const T* partial, Tap<T> tap) const { add(sum, Vec<T>::loadu(partial), tap); }
  void store(T* target, const State& sum) const { sum.store(target); }
};

template <typename T>
C10_ALWAYS_INLINE Vec<T> where_greater(Vec<T> a, Vec<T> b, Vec<T> yes, Vec<T> no) {
#if defined(CPU_CAPABILITY_AVX512)  // at::vec would turn the mask into a vector and back
  if constexpr (std::is_same_v<T, float>) return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_GT_OQ), no, yes);
#elif defined(CPU_CAPABILITY_DEFAULT) && !defined(__aarch64__)  // at::vec would branch for each lane
  typedef T Register __attribute__((vector_size(16)));
  Vec<T> chosen;
  for (size_t byte = 0; byte < sizeof(chosen); byte += sizeof(Register)) {
    const auto part_of = [byte](const Vec<T>& values) {
      Register part;
      std::memcpy(&part, reinterpret_cast<const char*>(&values) + byte, sizeof(part));
      return part;
    };
    const Register part = part_of(a) > part_of(b) ? part_of(yes) : part_of(no);
    std::memcpy(reinterpret_cast<char*>(&chosen) + byte, &part, sizeof(part));
  }
  return chosen;
#endif
  return Vec<T>::blendv(no, yes, a > b);
}

// Passes over NaN.
template <typename T>
struct Maximum {
  using State = Vec<T>;
  static constexpr int kParts = 1;

  State start(bool empty) const { return State(empty ? T(0) : T(roi::kLowestMaximum)); }
  void add(State& best, Vec<T> values, Tap<T>) const {
    // On x86, clamp_min is one instruction that keeps `best` beside a NaN. NEON's gives NaN.
    best = kIsa == Isa::kBaseline ? where_greater(values, best, values, best) : at::vec::clamp_min(best, values);
  }
  void merge(State& best, const T* partial, Tap<T> tap) const { add(best, Vec<T>::loadu(partial), tap); }
  void store(T* target, const State& best) const { best.store(target); }
};

// Also finds the first pixel that holds the maximum, and stores its bits `pixels_at` elements after the value.
template <typename T>
struct ArgMaximum {
  using Int = at::vec::int_same_size_t<T>;
  struct State {
    Vec<T> value, pixel;
  };
  static constexpr int kParts = 2;
  static constexpr int64_t kBias = int64_t(1) << 31;  // vectors compare as signed

  int64_t pixels_at = 0;
  // Lane l of the values of a tap is pixel `first_pixel + tap.index * pixels_per_index + lane_pixels[l]`.
  int64_t first_pixel = 0, pixels_per_index = 1;
  Vec<Int> lane_pixels = Vec<Int>(0);

  State start(bool empty) const {
    return {Maximum<T>().start(empty), at::vec::cast<T>(Vec<Int>(Int(roi::kNoPixel - kBias)))};
  }
  void add(State& best, Vec<T> values, Tap<T> tap) const {
    const Vec<Int> pixels = Vec<Int>(Int(first_pixel + tap.index * pixels_per_index - kBias)) + lane_pixels;
    best.pixel = where_greater(values, best.value, at::vec::cast<T>(pixels), best.pixel);
    Maximum<T>().add(best.value, values, tap);
  }
  void merge(State& best, const T* partial, Tap<T> tap) const {
    const Vec<T> values = Vec<T>::loadu(partial), pixels = Vec<T>::loadu(partial + pixels_at);
    const Vec<T> earlier = at::vec::cast<T>(at::vec::cast<Int>(pixels) < at::vec::cast<Int>(best.pixel));
    best.pixel = Vec<T>::blendv(best.pixel, pixels, (values > best.value) | ((values == best.value) & earlier));
    Maximum<T>().add(best.value, values, tap);
  }
  void store(T* target, const State& best) const {
    best.value.store(target);
    best.pixel.store(target + pixels_at);
  }
};

template <typename T, typename Body>
void with_reducer(const RoiTask<T>& task, Body&& body) {
  if (task.options.method != roi::Method::kMaximum) return body(Sum<T>());
  task.argmax ? body(ArgMaximum<T>()) : body(Maximum<T>());
}

// How many reductions may run side by side. Each further size is more code to compile, so the x86 baseline, whose
// vectors are plain arrays, does without.
#if defined(CPU_CAPABILITY_DEFAULT) && !defined(__aarch64__)
constexpr int kLargestGroup = 1;
#else
constexpr int kLargestGroup = 8;
#endif

template <int N>
using Count = std::integral_constant<int, N>;

// Calls `body(Count<N>(), first)` on groups that make up [0, count). Groups of several hide the latency of a sum.
template <int kLargest, typename Body>
C10_ALWAYS_INLINE void for_groups(int64_t count, Body&& body) {
  int64_t first = 0;
  if constexpr (kLargest >= 8) {
    for (; first + 8 <= count; first += 8) body(Count<8>(), first);
  }
  if constexpr (kLargest >= 4) {
    for (; first + 4 <= count; first += 4) body(Count<4>(), first);
  }
  for (; first < count; ++first) body(Count<1>(), first);
}

// N reductions over the same taps, stored `stride` apart. `take(state, tap, n)` brings in a tap for the n-th.
template <int N, typename Reducer, typename Taps, typename T, typename Take>
C10_ALWAYS_INLINE void reduce(const Reducer& reducer, const Taps taps, T* target, int64_t stride, Take take) {
  typename Reducer::State states[N];
#pragma GCC unroll 8
  for (int n = 0; n < N; ++n) states[n] = reducer.start(taps.size() == 0);
  taps.for_each([&](Tap<T> tap) C10_ALWAYS_INLINE_ATTRIBUTE {
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) take(states[n], tap, n);
  });
#pragma GCC unroll 8
  for (int n = 0; n < N; ++n) reducer.store(target + n * stride, states[n]);
}

// The transpose of N sums: adds vector n of `source`, weighted, at `target + n * target_stride + index * index_stride`.
template <int N, typename Taps, typename T>
C10_ALWAYS_INLINE void spread_over(const Taps taps, const T* source, int64_t source_stride, T* target,
                                   int64_t target_stride, int64_t index_stride, int64_t lanes = kLanes<T>) {
  Vec<T> values[N];
#pragma GCC unroll 8
  for (int n = 0; n < N; ++n) values[n] = Vec<T>::loadu(source + n * source_stride);
  taps.for_each([&](Tap<T> tap) C10_ALWAYS_INLINE_ATTRIBUTE {
    T* at = target + tap.index * index_stride;
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n, at += target_stride) {
      store_as(at, fmadd(values[n], Vec<T>(tap.weight), load_as<T>(at, lanes)), lanes);
    }
  });
}

// Writes `count` vectors of results into the pooled tensor: from `offset` on, each lane `lane_stride` after the last.
template <typename Reducer, typename T>
C10_NOINLINE void write_pooled(const RoiTask<T>& task, const Reducer& reducer, const T* vectors, int64_t count,
                               int64_t offset, int64_t lane_stride, int64_t lanes) {
  with_stored_type<T>(task.dtype, [&](auto stored) {
    lanes_to_rows(vectors, count, static_cast<decltype(stored)*>(task.pooled) + offset, lane_stride, lanes);
  });
  if constexpr (Reducer::kParts == 2) {
    constexpr int64_t L = kLanes<T>;
    const T* pixels = vectors + reducer.pixels_at;
    const auto unbiased = [](T bits) { return uint32_t(c10::bit_cast<typename Reducer::Int>(bits) + Reducer::kBias); };
    uint32_t* argmax = task.argmax + offset;
    const auto square = [&](int64_t first) {
      alignas(64) T block[L * L];
      transpose_square(pixels + first * L, L, block, L);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        for (int64_t i = 0; i < L; ++i) argmax[lane * lane_stride + first + i] = unbiased(block[lane * L + i]);
      }
    };
    cover_with_squares<T>(count, square, [&](int64_t i) {
      for (int64_t lane = 0; lane < lanes; ++lane) argmax[lane * lane_stride + i] = unbiased(pixels[i * L + lane]);
    });
  }
}

// The inverse of `write_pooled`, for the gradient.
template <typename T>
void read_pooled(const RoiTask<T>& task, T* vectors, int64_t count, int64_t offset, int64_t lane_stride,
                 int64_t lanes) {
  with_stored_type<T>(task.dtype, [&](auto stored) {
    const auto* rows = static_cast<const decltype(stored)*>(task.pooled) + offset;
    rows_to_lanes(rows, lane_stride, lanes, vectors, kLanes<T>, count);
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
