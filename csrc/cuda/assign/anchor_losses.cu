// Each loss, and each gradient, is one launch in which an anchor belongs to one thread. Where an anchor's class logits
// are adjacent, a warp shares them instead, so that loads are adjacent in either layout. There are no atomics.
#include "cuda/assign/anchor_losses.h"

#include "cuda/assign/anchor_targets.cuh"
#include "cuda/base/collective.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;

// `width` lanes share an anchor.
template <typename T>
__global__ void __launch_bounds__(kThreads) class_losses(AnchorLossProblem<T> p, int width) {
  const AnchorTargets<T>& targets = p.targets;
  for (int64_t thread : grid_stride(round_up<int64_t>(targets.count() * width, kWarpSize))) {
    const int64_t at = thread / width;
    const int lane = static_cast<int>(thread % width);
    T sum = 0;
    if (at < targets.count()) {
      const int64_t label = is_checked_positive(targets, at) ? targets.label_of(at) : kBackground;
      const int64_t source = start_of(p.predictions, at), target = p.losses ? 0 : start_of(p.gradient, at);
      const T weight = targets.weights[at], upstream = p.losses ? T(0) : p.upstream[at];
      for (int c = lane; c < p.predictions.width; c += width) {
        const T logit = load<T>(p.predictions, source + c * p.predictions.column_stride);
        const T share = c == label ? weight : T(0),
                class_weight = targets.class_weights ? targets.class_weights[c] : T(1);
        if (p.losses) {
          sum += class_weight * logit_entropy(logit, share);
        } else {
          store(p.gradient, target + c * p.gradient.column_stride,
                class_weight * logit_entropy_slope(logit, share) * upstream);
        }
      }
    }
    sum = warp_reduce(sum, Sum{}, width);
    if (p.losses && lane == 0 && at < targets.count()) p.losses[at] = sum;
  }
}

template <typename T, int kColumns>
__global__ void __launch_bounds__(kThreads) box_losses(AnchorLossProblem<T> p) {
  const AnchorTargets<T>& targets = p.targets;
  const AnchorBoxLoss<kColumns> loss(targets.variance_floor);
  for (int64_t at : grid_stride(targets.count())) {
    const bool positive = is_checked_positive(targets, at);
    T box[kColumns], truth[kColumns];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      box[c] = positive ? load<T>(p.predictions, start_of(p.predictions, at) + c * p.predictions.column_stride) : T(0);
      truth[c] = positive ? targets.true_column(at, c) : T(0);
    }
    if (p.losses) {
      p.losses[at] = positive ? targets.weights[at] * loss.value(box, truth) : T(0);
      continue;
    }
#pragma unroll 1
    for (int c = 0; c < kColumns; ++c) {
      const T slope = positive ? targets.weights[at] * p.upstream[at] * loss.slope(box, truth, c) : T(0);
      store(p.gradient, start_of(p.gradient, at) + c * p.gradient.column_stride, slope);
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) distribution_losses(AnchorLossProblem<T> p) {
  const AnchorTargets<T>& targets = p.targets;
  const int bins = p.predictions.width;
  for (int64_t at : grid_stride(targets.count())) {
    const int sides = is_checked_positive(targets, at) ? kSides : 0;
    T sum = 0;
    for (int side = 0; side < sides; ++side) {
      const int64_t source = start_of(p.predictions, at) + side * p.predictions.row_stride;
      const auto logit_of = [&](int bin) { return load<T>(p.predictions, source + bin * p.predictions.column_stride); };
      const BinnedDistance<T, decltype(logit_of)> loss(bins, logit_of, targets.true_distance(at, side, bins));
      if (p.losses) {
        sum += targets.weights[at] / kSides * loss.value();
        continue;
      }
      const int64_t target = start_of(p.gradient, at) + side * p.gradient.row_stride;
      const T scale = targets.weights[at] * p.upstream[at] / kSides;
      for (int bin = 0; bin < bins; ++bin)
        store(p.gradient, target + bin * p.gradient.column_stride, scale * loss.slope(bin));
    }
    if (p.losses) p.losses[at] = sum;
  }
}

}  // namespace

template <typename T>
void AnchorLossLaunchers<T>::classes(Stream stream, const AnchorLossProblem<T>& problem) {
  int width = 1;
  while (problem.predictions.column_stride == 1 && width < problem.predictions.width && width < kWarpSize) width *= 2;
  launch(class_losses<T>, stream, grid_for_threads(stream, problem.targets.count() * width, kThreads), problem, width);
}

template <typename T>
void AnchorLossLaunchers<T>::boxes(Stream stream, const AnchorLossProblem<T>& problem) {
  const auto kernel = problem.targets.columns == 5 ? box_losses<T, 5> : box_losses<T, 4>;
  launch(kernel, stream, grid_for_threads(stream, problem.targets.count(), kThreads), problem);
}

template <typename T>
void AnchorLossLaunchers<T>::distributions(Stream stream, const AnchorLossProblem<T>& problem) {
  launch(distribution_losses<T>, stream, grid_for_threads(stream, problem.targets.count(), kThreads), problem);
}

template struct AnchorLossLaunchers<float>;
template struct AnchorLossLaunchers<double>;

}  // namespace mylib::cuda
