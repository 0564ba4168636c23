// Elements of maps. Every thread takes the same branch on the dtype, so one kernel serves them all.
#pragma once

#include "cuda/base/maps.h"
#include "cuda/base/numeric.cuh"

namespace mylib::cuda {

__device__ inline int64_t offset_of(const Maps& maps, int64_t map, int64_t y, int64_t x) {
  return map * maps.map_stride + y * maps.row_stride + x * maps.column_stride;
}

template <typename T>
__device__ T load(const Maps& maps, int64_t offset) {
  if (maps.dtype == Dtype::Float32) return static_cast<const float*>(maps.data)[offset];
  if (maps.dtype == Dtype::Float16) return widen(static_cast<const Half*>(maps.data)[offset]);
  if (maps.dtype == Dtype::BFloat16) return widen(static_cast<const BFloat16*>(maps.data)[offset]);
  if (maps.dtype == Dtype::Bool) return static_cast<const uint8_t*>(maps.data)[offset] != 0;
  return static_cast<T>(static_cast<const double*>(maps.data)[offset]);
}

// The maps are floating.
template <typename T>
__device__ void store(const Maps& maps, int64_t offset, T value) {
  if (maps.dtype == Dtype::Float16) {
    static_cast<Half*>(maps.data)[offset] = narrow<Half>(static_cast<float>(value));
  } else if (maps.dtype == Dtype::BFloat16) {
    static_cast<BFloat16*>(maps.data)[offset] = narrow<BFloat16>(static_cast<float>(value));
  } else if (maps.dtype == Dtype::Float32) {
    static_cast<float*>(maps.data)[offset] = static_cast<float>(value);
  } else {
    static_cast<double*>(maps.data)[offset] = value;
  }
}

// Pixel number `index` of maps that are `height` by `width`.
struct Pixel {
  int64_t map;
  int32_t y, x;

  __device__ Pixel(int64_t index, int32_t height, int32_t width)
      : map(index / width / height),
        y(static_cast<int32_t>(index / width - map * height)),
        x(static_cast<int32_t>(index % width)) {}
};

}  // namespace mylib::cuda
