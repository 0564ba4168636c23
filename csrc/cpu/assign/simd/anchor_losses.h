#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "common/anchor_losses.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

// The most anchors that a kernel takes at once.
constexpr int64_t kAnchorsPerLossTask = 1024;

template <typename T>
struct AnchorLossProblem {
  AnchorTargets<T> targets;

  // [B, A, C] or [B, A, 4, R], of T or, beside float, of a half type. Class logits are adjacent along A or along C.
  const void* predictions;
  c10::ScalarType dtype;
  int64_t strides[4];
  int64_t length;  // of the last dimension

  // The forward writes `losses`. The backward reads `upstream`, and writes `gradient`, which is like the predictions.
  // Only the class loss writes for the background.
  T* losses;
  const T* upstream;
  void* gradient;
};

// Each takes the `count` anchors of one image from `first` on.
template <Isa, typename T>
struct AnchorLossKernels {
  static void classes(const AnchorLossProblem<T>& problem, int64_t image, int64_t first, int64_t count);
  static void boxes(const AnchorLossProblem<T>& problem, int64_t image, int64_t first, int64_t count);
  static void distributions(const AnchorLossProblem<T>& problem, int64_t image, int64_t first, int64_t count);
};

}  // namespace mylib::cpu
