// Turning a thread's number into a place.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace mylib::cuda {

// Divides numbers below 2³¹ by one that the host knows. A GPU has no instruction that divides integers, and takes about
// twenty for it; this multiplies by the reciprocal in three.
struct Divisor {
  struct Result {
    uint32_t quotient, remainder;
  };

  uint32_t value, multiplier, shift;

  // At most 2³¹. Nothing may be divided by a divisor of 0.
  static Divisor of(int64_t value) {
    if (value == 0) return {};
    uint32_t shift = 0;
    while ((int64_t{1} << shift) < value) ++shift;
    return {uint32_t(value), uint32_t((((int64_t{1} << shift) - value) << 32) / value + 1), shift};
  }

  __device__ Result divide(uint32_t number) const {
    const uint32_t quotient = (__umulhi(number, multiplier) + number) >> shift;
    return {quotient, number - quotient * value};
  }
};

// Takes the last digit, in `base`, off a number.
__device__ inline int64_t take_digit(int64_t& number, int64_t base) {
  const int64_t rest = number / base, digit = number - rest * base;
  number = rest;
  return digit;
}

// The pixel, counted row by row, that comes at `rank` if a map is taken column by column in bands of kBand rows. A
// stretch of ranks is then a compact tile, whose samples share more corners than those of a row. Ranks past the map
// stay as they are.
template <uint32_t kBand>
__device__ uint32_t in_bands(uint32_t rank, uint32_t height, uint32_t width) {
  const uint32_t row = rank / width, top = row / kBand * kBand;
  if (row >= height) return rank;
  const uint32_t rows = min(kBand, height - top), in_band = rank - top * width;
  return (top + in_band % rows) * width + in_band / rows;
}

}  // namespace mylib::cuda
