// Reductions over a warp or a block. Their order is fixed, so the same values give the same bits.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "cuda/base/types.h"

namespace mylib::cuda {

constexpr unsigned kFullWarp = 0xffffffffu;

// For one-dimensional blocks.
__device__ inline int lane_index() {
  return threadIdx.x % kWarpSize;
}

__device__ inline int warp_index() {
  return threadIdx.x / kWarpSize;
}

// The value held by lane (this lane ^ distance), for a number or a plain struct. The whole warp must call it.
template <typename T>
__device__ T shuffle_xor(T value, int distance) {
  static_assert(std::is_trivially_copyable_v<T>);
  constexpr int kWords = (sizeof(T) + 3) / 4;
  unsigned words[kWords] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = __shfl_xor_sync(kFullWarp, words[i], distance);
  memcpy(&value, words, sizeof(T));
  return value;
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Combines each group of `width` adjacent lanes (a power of two) with a commutative function, and gives every lane its
// group's result. The whole warp must call it.
template <typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine, int width = kWarpSize) {
  for (int distance = width / 2; distance > 0; distance /= 2) value = combine(value, shuffle_xor(value, distance));
  return value;
}

// Gives every thread the block's result. The block is one-dimensional and made of whole warps, and all of it must call.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarpSize];
  value = warp_reduce(value, combine);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();  // the next call writes of_warp again
  return value;
}

}  // namespace mylib::cuda
