// Launching a kernel, and finding a thread's share of the work.
#pragma once

#include <cuda_runtime.h>

// assert() in a kernel is how bad indices are reported, so it stays on in every build.
#undef NDEBUG
#include <algorithm>
#include <cassert>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/host_device.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;  // for dynamic_shared()
};

// A grid for `tasks` that a block takes one at a time with block_stride(). Any count will do, 0 included.
inline Grid grid_for_blocks(Stream stream, int64_t tasks, dim3 threads, size_t shared_bytes = 0) {
  // Many more blocks than can run at once, so that the GPU's scheduler evens out unequal tasks.
  const int64_t most = int64_t{stream.multiprocessors} * stream.multiprocessors * 4;
  return {dim3(static_cast<unsigned>(std::min(tasks, most))), threads, shared_bytes};
}

// A grid for `items` that a thread takes one at a time with grid_stride().
inline Grid grid_for_threads(Stream stream, int64_t items, int threads = 256) {
  return grid_for_blocks(stream, ceil_div<int64_t>(items, threads), threads);
}

// Queues the kernel, and throws if CUDA refuses it. A grid of no blocks does nothing.
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Stream stream, const Grid& grid, Arguments&&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream.handle);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...);
  if (status != cudaSuccess) {
    cudaGetLastError();  // or torch would report the same error again at its next launch
    throw std::runtime_error(std::string("mylib: CUDA error: ") + cudaGetErrorString(status));
  }
}

// first, first + step, ... below last, for a range-based for.
template <typename Index>
struct Stride {
  Index first, last, step;

  __device__ Stride begin() const { return *this; }
  __device__ Stride end() const { return *this; }
  __device__ Index operator*() const { return first; }
  __device__ void operator++() { first += step; }
  __device__ bool operator!=(const Stride&) const { return first < last; }
};

// This thread's share of [0, count), dealt out over a one-dimensional grid.
__device__ inline Stride<int64_t> grid_stride(int64_t count) {
  return {int64_t{blockIdx.x} * blockDim.x + threadIdx.x, count, int64_t{gridDim.x} * blockDim.x};
}

// This block's share of [0, count). All its threads get the same, so the loop may hold barriers.
__device__ inline Stride<int64_t> block_stride(int64_t count) {
  return {blockIdx.x, count, gridDim.x};
}

// This thread's share of [0, count), dealt out over a one-dimensional block.
__device__ inline Stride<int> thread_stride(int count) {
  return {static_cast<int>(threadIdx.x), count, static_cast<int>(blockDim.x)};
}

// The block's Grid::shared_bytes of shared memory, aligned to 16.
template <typename T>
__device__ T* dynamic_shared() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

}  // namespace mylib::cuda
