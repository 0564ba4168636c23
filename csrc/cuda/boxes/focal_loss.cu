// A thread for each logit. A sum is made by blocks whose number depends on the size alone, so it has the same bits on
// every run.
#include "cuda/boxes/focal_loss.h"

#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/numeric.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMostBlocks = 4096;

// T is double only where every array is.
template <typename T>
__device__ T load(const FocalArray& array, int64_t i) {
  if constexpr (std::is_same_v<T, float>) {
    if (array.dtype == Dtype::Float16) return widen(static_cast<const Half*>(array.data)[i]);
    if (array.dtype == Dtype::BFloat16) return widen(static_cast<const BFloat16*>(array.data)[i]);
  }
  return static_cast<const T*>(array.data)[i];
}

template <typename T>
__device__ void store(const FocalArray& array, int64_t i, T value) {
  if constexpr (std::is_same_v<T, float>) {
    if (array.dtype == Dtype::Float16) return void(static_cast<Half*>(array.data)[i] = narrow<Half>(value));
    if (array.dtype == Dtype::BFloat16) return void(static_cast<BFloat16*>(array.data)[i] = narrow<BFloat16>(value));
  }
  static_cast<T*>(array.data)[i] = value;
}

template <typename T, bool kSquare>
__global__ void __launch_bounds__(kThreads) losses(FocalProblem p, double* block_sums) {
  T sum = 0;
  for (int64_t i : grid_stride(p.count)) {
    const T loss = FocalLoss<T, kSquare>(load<T>(p.logits, i), load<T>(p.targets, i), p.options).value();
    if (p.output.data) store(p.output, i, loss);
    sum += loss;
  }
  if (p.output.data) return;
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) block_sums[blockIdx.x] = sum;
}

template <typename T, bool kSquare>
__global__ void __launch_bounds__(kThreads) gradients(FocalProblem p, bool of_logits) {
  for (int64_t i : grid_stride(p.count)) {
    const FocalLoss<T, kSquare> loss(load<T>(p.logits, i), load<T>(p.targets, i), p.options);
    const T upstream = load<T>(p.upstream, i * p.upstream_stride) * static_cast<T>(p.scale);
    store(p.output, i, upstream * (of_logits ? loss.logit_slope() : loss.target_slope()));
  }
}

Grid grid_of(const FocalProblem& problem) {
  return {dim3(static_cast<unsigned>(focal_blocks(problem.count))), dim3(kThreads)};
}

}  // namespace

int64_t focal_blocks(int64_t count) {
  return lesser(kMostBlocks, ceil_div<int64_t>(count, kThreads));
}

void launch_focal_loss(Stream stream, const FocalProblem& problem, double* block_sums) {
  const auto narrow_kernel = problem.options.gamma == 2 ? losses<float, true> : losses<float, false>;
  launch(problem.wide ? losses<double, false> : narrow_kernel, stream, grid_of(problem), problem, block_sums);
}

void launch_focal_gradient(Stream stream, const FocalProblem& problem, bool of_logits) {
  const auto narrow_kernel = problem.options.gamma == 2 ? gradients<float, true> : gradients<float, false>;
  launch(problem.wide ? gradients<double, false> : narrow_kernel, stream, grid_of(problem), problem, of_logits);
}

}  // namespace mylib::cuda
