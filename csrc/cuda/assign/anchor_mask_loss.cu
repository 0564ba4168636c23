// The mask loss of a batch. No logit is stored, and each sum belongs to one thread or block, so there are no atomics.
//
// For the losses and the coefficients' gradient, a block takes an anchor, and its threads share the pixels of the true
// box. For the prototypes' gradient, a warp first lists each image's positive anchors in order. A thread then takes one
// pixel, and goes through that list. Gradients are summed in registers, for a group of channels at a time.
#include "cuda/assign/anchor_losses.h"
#include "cuda/assign/anchor_targets.cuh"
#include "cuda/base/warp_tasks.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 128;

template <typename T>
constexpr int kGroup = 128 / sizeof(T);  // channels

// The mask that one positive anchor predicts, and the true one.
template <typename T>
struct AnchorMask {
  const AnchorLossProblem<T>& p;
  const AnchorMasks<T>& m;
  int64_t image, instance, coefficients;
  Window window;

  __device__ AnchorMask(const AnchorLossProblem<T>& p, const AnchorMasks<T>& m, int64_t at)
      : p(p),
        m(m),
        image(at / p.targets.anchors),
        instance(p.targets.label_of(at)),
        coefficients(start_of(p.predictions, at)),
        window(p.targets.window_of(at, m.prototypes.height, m.prototypes.width)) {}

  __device__ T coefficient(int c) const {
    return load<T>(p.predictions, coefficients + c * p.predictions.column_stride);
  }

  __device__ T prototype(int c, int32_t y, int32_t x) const {
    return load<T>(m.prototypes, image * m.prototypes.image_stride + offset_of(m.prototypes, c, y, x));
  }

  __device__ T logit(int32_t y, int32_t x) const {
    T sum = 0;
    for (int c = 0; c < p.predictions.width; ++c) sum = fma(coefficient(c), prototype(c, y, x), sum);
    return sum;
  }

  __device__ T target(int32_t y, int32_t x) const {
    const T value = load<T>(m.masks, offset_of(m.masks, m.overlap ? image : instance, y, x));
    return m.overlap ? T(value == static_cast<T>(instance)) : value;
  }

  // Calls `body(y, x)` for this thread's share of the window.
  template <typename Body>
  __device__ void for_each_pixel(Body body) const {
    if (window.empty()) return;
    const int32_t width = window.width(), step_down = kThreads / width, step_right = kThreads % width;
    int32_t x = threadIdx.x % width;
    for (int32_t y = threadIdx.x / width; y < window.height(); y += step_down) {
      body(window.rows.first + y, window.columns.first + x);
      x += step_right;
      if (x >= width) x -= width, ++y;
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) mask_losses(AnchorLossProblem<T> p, AnchorMasks<T> m) {
  for (int64_t at : block_stride(p.targets.count())) {
    T loss = 0;
    if (is_checked_positive(p.targets, at)) {
      const AnchorMask<T> mask(p, m, at);
      mask.for_each_pixel([&](int32_t y, int32_t x) { loss += logit_entropy(mask.logit(y, x), mask.target(y, x)); });
      loss = p.targets.over_area(block_reduce(loss, Sum{}), at);
    }
    if (threadIdx.x == 0) p.losses[at] = loss;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) coefficient_gradients(AnchorLossProblem<T> p, AnchorMasks<T> m) {
  const int channels = p.predictions.width;
  for (int64_t at : block_stride(p.targets.count())) {
    if (!is_checked_positive(p.targets, at)) continue;
    const AnchorMask<T> mask(p, m, at);
    const T scale = p.targets.over_area(p.upstream[at], at);
    for (int first = 0; first < channels; first += kGroup<T>) {
      T sums[kGroup<T>] = {};
      mask.for_each_pixel([&](int32_t y, int32_t x) {
        const T slope = scale * logit_entropy_slope(mask.logit(y, x), mask.target(y, x));
#pragma unroll
        for (int i = 0; i < kGroup<T>; ++i) {
          if (first + i < channels) sums[i] = fma(slope, mask.prototype(first + i, y, x), sums[i]);
        }
      });
#pragma unroll
      for (int i = 0; i < kGroup<T>; ++i) {
        if (first + i >= channels) continue;
        const T sum = block_reduce(sums[i], Sum{});
        if (threadIdx.x == 0) store(p.gradient, start_of(p.gradient, at) + (first + i) * p.gradient.column_stride, sum);
      }
    }
  }
}

template <typename T>
__global__ void list_positives(AnchorTargets<T> targets, AnchorMasks<T> m) {
  for (int64_t image : warp_stride(targets.images)) {
    const int64_t row = image * targets.anchors;
    int64_t count = 0;
    for (int64_t first = 0; first < targets.anchors; first += kWarpSize) {
      const int64_t anchor = first + lane_index();
      const bool positive = anchor < targets.anchors && is_checked_positive(targets, row + anchor);
      const unsigned lanes = __ballot_sync(kFullWarp, positive);
      if (positive) m.positives[row + count + __popc(lanes & ((1u << lane_index()) - 1))] = anchor;
      count += __popc(lanes);
    }
    if (lane_index() == 0) m.positive_counts[image] = count;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) prototype_gradients(AnchorLossProblem<T> p, AnchorMasks<T> m) {
  const int channels = p.predictions.width;
  for (int64_t index : grid_stride(p.targets.images * m.prototypes.height * m.prototypes.width)) {
    const Pixel pixel(index, m.prototypes.height, m.prototypes.width);
    const int64_t image = pixel.map, row = image * p.targets.anchors;
    for (int first = 0; first < channels; first += kGroup<T>) {
      T sums[kGroup<T>] = {};
      for (int64_t next = 0; next < m.positive_counts[image]; ++next) {
        const int64_t anchor = m.positives[row + next], at = row + anchor;
        const T* box = p.targets.truth + (image * p.targets.objects + p.targets.matches[at]) * 4;
        if (!(pixel.x >= box[0] && pixel.y >= box[1] && pixel.x < box[2] && pixel.y < box[3])) continue;
        const AnchorMask<T> mask(p, m, at);
        const T slope = p.targets.over_area(p.upstream[at], at) *
                        logit_entropy_slope(mask.logit(pixel.y, pixel.x), mask.target(pixel.y, pixel.x));
#pragma unroll
        for (int i = 0; i < kGroup<T>; ++i) {
          if (first + i < channels) sums[i] = fma(slope, mask.coefficient(first + i), sums[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < kGroup<T>; ++i) {
        if (first + i >= channels) continue;
        store(m.gradient, image * m.gradient.image_stride + offset_of(m.gradient, first + i, pixel.y, pixel.x),
              sums[i]);
      }
    }
  }
}

}  // namespace

template <typename T>
void launch_anchor_mask_loss(Stream stream, const AnchorLossProblem<T>& problem, const AnchorMasks<T>& masks) {
  const AnchorTargets<T>& targets = problem.targets;
  const Grid block_per_anchor = grid_for_blocks(stream, targets.count(), kThreads);
  if (problem.losses) launch(mask_losses<T>, stream, block_per_anchor, problem, masks);
  if (problem.gradient.data) launch(coefficient_gradients<T>, stream, block_per_anchor, problem, masks);
  if (!masks.gradient.data) return;
  const int64_t pixels = targets.images * masks.prototypes.height * masks.prototypes.width;
  launch(list_positives<T>, stream, grid_for_warps(stream, targets.images), targets, masks);
  launch(prototype_gradients<T>, stream, grid_for_threads(stream, pixels, kThreads), problem, masks);
}

template void launch_anchor_mask_loss(Stream, const AnchorLossProblem<float>&, const AnchorMasks<float>&);
template void launch_anchor_mask_loss(Stream, const AnchorLossProblem<double>&, const AnchorMasks<double>&);

}  // namespace mylib::cuda
