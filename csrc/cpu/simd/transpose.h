// Moves values between rows in memory and the lanes of vectors.
#pragma once

#include <algorithm>

#include "cpu/simd/vec.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// Transposes a square as wide as a vector.
template <typename T>
C10_ALWAYS_INLINE void transpose_square(const T* source, int64_t source_stride, T* target, int64_t target_stride) {
#if defined(CPU_CAPABILITY_AVX2)
  // Loading half rows saves the third round of shuffles that torch's version has.
  if constexpr (std::is_same_v<T, float>) {
    for (int half = 0; half < 8; half += 4) {
      const auto pair = [&](int row) {
        return _mm256_loadu2_m128(source + (row + 4) * source_stride + half, source + row * source_stride + half);
      };
      const __m256 a = pair(0), b = pair(1), c = pair(2), d = pair(3);
      const __m256 ab_low = _mm256_unpacklo_ps(a, b), ab_high = _mm256_unpackhi_ps(a, b);
      const __m256 cd_low = _mm256_unpacklo_ps(c, d), cd_high = _mm256_unpackhi_ps(c, d);
      _mm256_storeu_ps(target + half * target_stride, _mm256_shuffle_ps(ab_low, cd_low, 0x44));
      _mm256_storeu_ps(target + (half + 1) * target_stride, _mm256_shuffle_ps(ab_low, cd_low, 0xee));
      _mm256_storeu_ps(target + (half + 2) * target_stride, _mm256_shuffle_ps(ab_high, cd_high, 0x44));
      _mm256_storeu_ps(target + (half + 3) * target_stride, _mm256_shuffle_ps(ab_high, cd_high, 0xee));
    }
    return;
  }
#endif
  at::vec::transpose_mxn<T, kLanes<T>, kLanes<T>>(source, source_stride, target, target_stride);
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
