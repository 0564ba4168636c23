// Work that is dealt out to warps, such as the rows of a map.
#pragma once

#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"

namespace mylib::cuda {

// A grid for `tasks` that a warp takes one at a time with warp_stride().
inline Grid grid_for_warps(Stream stream, int64_t tasks) {
  return grid_for_threads(stream, tasks * kWarpSize);
}

// This warp's share of [0, count). All its lanes get the same, so the loop may hold shuffles.
__device__ inline Stride<int64_t> warp_stride(int64_t count) {
  const Stride<int64_t> threads = grid_stride(count);
  return {threads.first / kWarpSize, count, threads.step / kWarpSize};
}

// This lane's share of [0, count), dealt out over its warp.
__device__ inline Stride<int> lane_stride(int count) {
  return {lane_index(), count, kWarpSize};
}

}  // namespace mylib::cuda
