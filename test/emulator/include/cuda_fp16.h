// float16 as storage only: kernels compute in float.
#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};

inline float __half2float(__half value) {
  const unsigned magnitude = value.bits & 0x7fffu, sign = (value.bits & 0x8000u) << 16;
  if (magnitude >= 0x7c00) return __uint_as_float(sign | 0x7f800000 | magnitude << 13);
  return __uint_as_float(sign | magnitude << 13) * 0x1p112f;
}

inline __half __float2half(float value) {
  const unsigned bits = __float_as_uint(fabsf(value));
  unsigned magnitude = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;  // to nearest, ties to even
  if (fabsf(value) < 0x1p-14f) magnitude = lrintf(fabsf(value) * 0x1p24f);
  if (fabsf(value) >= 65520.f) magnitude = 0x7c00;
  if (value != value) magnitude = 0x7e00;
  return {static_cast<uint16_t>((__float_as_uint(value) >> 16 & 0x8000) | magnitude)};
}
