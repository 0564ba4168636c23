// Transposes a square of values held in as many vectors as a vector has lanes.
#pragma once

#include <tuple>
#include <type_traits>

#include "cpu/simd/vec.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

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

template <typename T>
C10_ALWAYS_INLINE void transpose_lanes(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kCount = kLanes<T>;
#if defined(CPU_CAPABILITY_AVX2)
  // AVX2 has no cheap zip across a whole vector: transpose within halves, then exchange halves.
  if constexpr (std::is_same_v<T, float>) {
    __m256 quads[8];
    for (int i = 0; i < 8; i += 4) {
      const __m256 a = _mm256_unpacklo_ps(rows[i], rows[i + 1]), b = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
      const __m256 c = _mm256_unpackhi_ps(rows[i], rows[i + 1]), d = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
      quads[i] = _mm256_shuffle_ps(a, b, 0x44);
      quads[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
      quads[i + 2] = _mm256_shuffle_ps(c, d, 0x44);
      quads[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
    }
    for (int i = 0; i < 4; ++i) {
      rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
      rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
    }
    return;
  }
#elif !defined(CPU_CAPABILITY_AVX512) && !defined(__aarch64__)
  // These vectors are arrays in memory anyway.
  T values[kCount][kCount], swapped[kCount][kCount];
  for (int i = 0; i < kCount; ++i) rows[i].store(values[i]);
  for (int i = 0; i < kCount; ++i) {
    for (int j = 0; j < kCount; ++j) swapped[i][j] = values[j][i];
  }
  for (int i = 0; i < kCount; ++i) rows[i] = Vec<T>::loadu(swapped[i]);
  return;
#endif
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

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
