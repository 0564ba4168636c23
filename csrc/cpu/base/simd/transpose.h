// Moves values between rows in memory and the lanes of vectors.
#pragma once

#include <algorithm>
#include <tuple>
#include <type_traits>

#include "cpu/base/simd/vec.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr bool kVectorsAreRegisters = true;
#else
constexpr bool kVectorsAreRegisters = false;
#endif

#if defined(CPU_CAPABILITY_AVX2)
// AVX2 has no cheap zip across a whole vector. This transposes the 4 by 4 square in each half of four vectors.
C10_ALWAYS_INLINE void transpose_halves(__m256 a, __m256 b, __m256 c, __m256 d, __m256* result) {
  const __m256 ab_low = _mm256_unpacklo_ps(a, b), ab_high = _mm256_unpackhi_ps(a, b);
  const __m256 cd_low = _mm256_unpacklo_ps(c, d), cd_high = _mm256_unpackhi_ps(c, d);
  result[0] = _mm256_shuffle_ps(ab_low, cd_low, 0x44);
  result[1] = _mm256_shuffle_ps(ab_low, cd_low, 0xee);
  result[2] = _mm256_shuffle_ps(ab_high, cd_high, 0x44);
  result[3] = _mm256_shuffle_ps(ab_high, cd_high, 0xee);
}
#endif

// Alternates the lanes of `a` and `b`.
template <typename T>
C10_ALWAYS_INLINE void zip_lanes(const Vec<T>& a, const Vec<T>& b, Vec<T>& low, Vec<T>& high) {
#if defined(__aarch64__)
  if constexpr (std::is_same_v<T, float> && kLanes<T> == 4) {
    low = vzip1q_f32(a, b);
    high = vzip2q_f32(a, b);
    return;
  }
#endif
  std::tie(low, high) = at::vec::interleave2(a, b);
}

// Transposes a square held in as many vectors as a vector has lanes.
template <typename T>
C10_ALWAYS_INLINE void transpose_lanes(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kCount = kLanes<T>;
#if defined(CPU_CAPABILITY_AVX2)
  if constexpr (std::is_same_v<T, float>) {
    __m256 halves[8];
    for (int i = 0; i < 8; i += 4) transpose_halves(rows[i], rows[i + 1], rows[i + 2], rows[i + 3], halves + i);
    for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(halves[i], halves[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(halves[i], halves[i + 4], 0x31);
    }
    return;
  }
#endif
  if constexpr (!kVectorsAreRegisters) {
    T values[kCount * kCount], swapped[kCount * kCount];
    for (int i = 0; i < kCount; ++i) rows[i].store(values + i * kCount);
    at::vec::transpose_mxn<T, kCount, kCount>(values, kCount, swapped, kCount);
    for (int i = 0; i < kCount; ++i) rows[i] = Vec<T>::loadu(swapped + i * kCount);
    return;
  }
  // Each round of zips rotates the bits of (row, lane) by one place.
#pragma GCC unroll 4
  for (int span = 1; span < kCount; span *= 2) {
    Vec<T> zipped[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) zip_lanes(rows[i], rows[i + kCount / 2], zipped[2 * i], zipped[2 * i + 1]);
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) rows[i] = zipped[i];
  }
}

// Lane i of the result is the sum of the lanes of rows[i]. `rows` is overwritten.
template <typename T>
C10_ALWAYS_INLINE Vec<T> sum_each(Vec<T> (&rows)[kLanes<T>]) {
  transpose_lanes<T>(rows);
  Vec<T> total = rows[0];
  for (int i = 1; i < kLanes<T>; ++i) total = total + rows[i];
  return total;
}

// Transposes a square in memory that is as wide as a vector.
template <typename T>
C10_ALWAYS_INLINE void transpose_square(const T* source, int64_t source_stride, T* target, int64_t target_stride) {
#if defined(CPU_CAPABILITY_AVX2)
  // Loading half rows saves the exchange of halves.
  if constexpr (std::is_same_v<T, float>) {
    for (int half = 0; half < 8; half += 4) {
      const auto pair = [&](int row) {
        return _mm256_loadu2_m128(source + (row + 4) * source_stride + half, source + row * source_stride + half);
      };
      __m256 rows[4];
      transpose_halves(pair(0), pair(1), pair(2), pair(3), rows);
      for (int i = 0; i < 4; ++i) _mm256_storeu_ps(target + (half + i) * target_stride, rows[i]);
    }
    return;
  }
#endif
  if constexpr (kVectorsAreRegisters) {
    Vec<T> rows[kLanes<T>];
    for (int i = 0; i < kLanes<T>; ++i) rows[i] = Vec<T>::loadu(source + i * source_stride);
    transpose_lanes<T>(rows);
    for (int i = 0; i < kLanes<T>; ++i) rows[i].store(target + i * target_stride);
  } else {
    at::vec::transpose_mxn<T, kLanes<T>, kLanes<T>>(source, source_stride, target, target_stride);
  }
}

// Calls `square(i)` for stretches [i, i + lanes) that cover most of [0, count), and `single(i)` for what is left.
template <typename T, typename Square, typename Single>
C10_ALWAYS_INLINE void cover_with_squares(int64_t count, Square square, Single single) {
  int64_t done = 0;
  while (count >= kLanes<T> && count - done > 1) {
    const int64_t first = std::min(done, count - kLanes<T>);  // the last square overlaps the one before
    square(first);
    done = first + kLanes<T>;
  }
  for (; done < count; ++done) single(done);
}

// rows[lane * row_stride + i] = lane of vector i, for `count` adjacent vectors and their first `lanes` lanes.
template <typename T, typename Stored>
C10_NOINLINE void lanes_to_rows(const T* vectors, int64_t count, Stored* rows, int64_t row_stride, int64_t lanes) {
  constexpr int64_t L = kLanes<T>;
  const auto square = [&](int64_t i) {
    if constexpr (std::is_same_v<T, Stored>) {
      if (lanes == L) return transpose_square(vectors + i * L, L, rows + i, row_stride);
    }
    alignas(64) T block[L * L];
    transpose_square(vectors + i * L, L, block, L);
    for (int64_t lane = 0; lane < lanes; ++lane) store_as(rows + lane * row_stride + i, load_as<T>(block + lane * L));
  };
  cover_with_squares<T>(count, square, [&](int64_t i) {
    for (int64_t lane = 0; lane < lanes; ++lane) rows[lane * row_stride + i] = Stored(vectors[i * L + lane]);
  });
}

// The inverse, into vectors that are `vector_stride` apart. Lanes beyond `lanes` are unspecified.
template <typename T, typename Stored>
C10_NOINLINE void rows_to_lanes(const Stored* rows, int64_t row_stride, int64_t lanes, T* vectors,
                                int64_t vector_stride, int64_t count) {
  constexpr int64_t L = kLanes<T>;
  const auto square = [&](int64_t i) {
    if constexpr (std::is_same_v<T, Stored>) {
      if (lanes == L) return transpose_square(rows + i, row_stride, vectors + i * vector_stride, vector_stride);
    }
    alignas(64) T block[L * L];
    for (int64_t lane = 0; lane < L; ++lane) {
      load_as<T>(rows + std::min(lane, lanes - 1) * row_stride + i).store(block + lane * L);
    }
    transpose_square(block, L, vectors + i * vector_stride, vector_stride);
  };
  cover_with_squares<T>(count, square, [&](int64_t i) {
    for (int64_t lane = 0; lane < lanes; ++lane) vectors[i * vector_stride + lane] = T(rows[lane * row_stride + i]);
  });
}

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
