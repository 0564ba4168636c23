#pragma once

#include "common/anchor_losses.h"
#include "cuda/base/maps.h"

namespace mylib::cuda {

template <typename T>
struct AnchorLossProblem {
  AnchorTargets<T> targets;
  Maps predictions;  // [B, A, 4, R], or [B, A, 1, C]: each anchor has one map

  // The forward writes `losses`. The backward reads `upstream` and writes `gradient`, which starts as zeros for the
  // distributions and the masks' coefficients.
  T* losses;
  const T* upstream;
  Maps gradient;
};

template <typename T>
struct AnchorMasks {
  Maps prototypes, masks;
  bool overlap;

  // For the prototypes' gradient. `positives` is [B, A], and holds `positive_counts[image]` anchors for each image.
  Maps gradient;
  int64_t *positives, *positive_counts;
};

template <typename T>
struct AnchorLossLaunchers {
  static void classes(Stream stream, const AnchorLossProblem<T>& problem);
  static void boxes(Stream stream, const AnchorLossProblem<T>& problem);
  static void distributions(Stream stream, const AnchorLossProblem<T>& problem);
};

// The losses, or each gradient that has data.
template <typename T>
void launch_anchor_mask_loss(Stream stream, const AnchorLossProblem<T>& problem, const AnchorMasks<T>& masks);

}  // namespace mylib::cuda
