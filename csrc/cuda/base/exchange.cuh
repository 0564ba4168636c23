// Sums that leave each thread with another result, where those of collective.cuh give all threads the same.
#pragma once

#include "cuda/base/collective.cuh"

namespace mylib::cuda {

// Of two lanes `distance` apart, the first gets the total of their `low` and the second that of their `high`. Folding
// n values among n lanes so takes n - 1 shuffles, and leaves total i with lane i. The whole warp must call it.
template <typename T>
__device__ T fold(T low, T high, int distance) {
  const bool is_second = threadIdx.x & distance;
  return (is_second ? high : low) + shuffle_xor(is_second ? low : high, distance);
}

struct Scanned {
  int before, total;  // the sum over the threads before this one, and over all
};

// The whole block, of kThreads, must call it. It ends with a barrier.
template <int kThreads>
__device__ Scanned block_scan(int count) {
  __shared__ int of_warp[kThreads / kWarpSize];
  int running = count;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kFullWarp, running, distance);
    if (lane_index() >= distance) running += earlier;
  }
  if (lane_index() == kWarpSize - 1) of_warp[warp_index()] = running;
  __syncthreads();
  Scanned scanned{running - count, 0};
#pragma unroll
  for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
    scanned.total += of_warp[warp];
    if (warp < warp_index()) scanned.before += of_warp[warp];
  }
  __syncthreads();
  return scanned;
}

// The middle step of a counting sort: replaces kThreads × kEach counts in shared memory by the sums of those before
// them, and returns the total. The whole block must call it. It begins and ends with a barrier.
template <int kThreads, int kEach>
__device__ int counts_to_starts(int* counts) {
  __syncthreads();
  int* own = counts + threadIdx.x * kEach;
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) sum += own[i];
  Scanned scanned = block_scan<kThreads>(sum);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int count = own[i];
    own[i] = scanned.before;
    scanned.before += count;
  }
  __syncthreads();
  return scanned.total;
}

}  // namespace mylib::cuda
