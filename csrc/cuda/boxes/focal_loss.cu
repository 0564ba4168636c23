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

// Where the options come from. Each has its own kernels, so that the usual one stays short.
enum class Source { kSquare, kNumbers, kLists };

template <typename T, Source kSource>
__device__ T part_of(const FocalProblem& p, int64_t i, FocalPart part) {
  const T logit = load<T>(p.logits, i), target = load<T>(p.targets, i);
  if constexpr (kSource == Source::kLists) {
    const double alpha = p.alpha.at(i), gamma = p.gamma.at(i);
    assert(is_focal_alpha(alpha) && "sigmoid_focal_loss: alpha must be from 0 to 1, or -1");
    assert(gamma - gamma == 0 && "sigmoid_focal_loss: gamma must be finite");
    const FocalOptions options = focal_options(alpha, gamma);
    return std::is_same_v<T, float> && gamma == 2 ? FocalLoss<T, true>(logit, target, options).part(part)
                                                  : FocalLoss<T, false>(logit, target, options).part(part);
  } else {
    return FocalLoss<T, kSource == Source::kSquare>(logit, target, p.options).part(part);
  }
}

// Calls `body(T{}, source)`, where `source()` is a constant.
template <typename Body>
void with_kernel_types(const FocalProblem& problem, Body body) {
  const std::integral_constant<Source, Source::kLists> lists;
  const std::integral_constant<Source, Source::kNumbers> numbers;
  if (problem.alpha.values) return problem.wide ? body(double{}, lists) : body(float{}, lists);
  if (problem.wide) return body(double{}, numbers);
  if (problem.options.gamma != 2) return body(float{}, numbers);
  body(float{}, std::integral_constant<Source, Source::kSquare>{});
}

template <typename T, Source kSource>
__global__ void __launch_bounds__(kThreads) losses(FocalProblem p, double* block_sums) {
  T sum = 0;
  for (int64_t i : grid_stride(p.count)) {
    const T loss = part_of<T, kSource>(p, i, FocalPart::kLoss);
    if (p.output.data) store(p.output, i, loss);
    sum += loss;
  }
  if (p.output.data) return;
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) block_sums[blockIdx.x] = sum;
}

template <typename T, Source kSource>
__global__ void __launch_bounds__(kThreads) gradients(FocalProblem p, FocalPart part) {
  for (int64_t i : grid_stride(p.count)) {
    const T upstream = load<T>(p.upstream, i * p.upstream_stride) * static_cast<T>(p.scale);
    store(p.output, i, upstream * part_of<T, kSource>(p, i, part));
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
  with_kernel_types(problem, [&](auto zero, auto source) {
    launch(losses<decltype(zero), decltype(source)::value>, stream, grid_of(problem), problem, block_sums);
  });
}

void launch_focal_gradient(Stream stream, const FocalProblem& problem, FocalPart part) {
  with_kernel_types(problem, [&](auto zero, auto source) {
    launch(gradients<decltype(zero), decltype(source)::value>, stream, grid_of(problem), problem, part);
  });
}

}  // namespace mylib::cuda
