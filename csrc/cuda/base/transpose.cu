// ATen's copy between memory formats is coalesced on one side only; this goes through shared memory to be so on both.
#include "cuda/base/launch.cuh"
#include "cuda/base/numeric.cuh"
#include "cuda/base/transpose.h"

namespace mylib::cuda {
namespace {

constexpr int kSide = 64;
constexpr int kRowsAtOnce = 4;

template <typename Source, typename T>
__global__ void transpose_kernel(Transposition matrices, int64_t tiles_down, int64_t tiles_across) {
  __shared__ Acc<T> tile[kSide][kSide + 1];
  const int64_t rows = matrices.rows, columns = matrices.columns;
  const int along = threadIdx.x;
  for (int64_t index : block_stride(matrices.count * tiles_down * tiles_across)) {
    const int64_t strip = index / tiles_across, matrix = strip / tiles_down;
    const int64_t top = (strip - matrix * tiles_down) * kSide, left = (index - strip * tiles_across) * kSide;
    const Source* source = static_cast<const Source*>(matrices.source) + matrix * rows * columns;
    T* target = static_cast<T*>(matrices.target) + matrix * rows * columns;
#pragma unroll 8
    for (int step = 0; step < kSide; step += kRowsAtOnce) {
      const int i = step + threadIdx.y;
      if (top + i < rows && left + along < columns) tile[i][along] = widen(source[(top + i) * columns + left + along]);
    }
    __syncthreads();
#pragma unroll 8
    for (int step = 0; step < kSide; step += kRowsAtOnce) {
      const int i = step + threadIdx.y;
      if (left + i < columns && top + along < rows) target[(left + i) * rows + top + along] = narrow<T>(tile[along][i]);
    }
    __syncthreads();
  }
}

}  // namespace

void transpose(Stream stream, const Transposition& matrices) {
  const int64_t down = ceil_div<int64_t>(matrices.rows, kSide), across = ceil_div<int64_t>(matrices.columns, kSide);
  const Grid grid = grid_for_blocks(stream, matrices.count * down * across, dim3(kSide, kRowsAtOnce));
  dispatch_floating(matrices.dtype, [&](auto element) {
    using T = decltype(element);
    launch(matrices.from_sums ? transpose_kernel<Acc<T>, T> : transpose_kernel<T, T>, stream, grid, matrices, down,
           across);
  });
}

}  // namespace mylib::cuda
