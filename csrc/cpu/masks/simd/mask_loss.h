#pragma once

#include <cstdint>

#include "cpu/base/isa.h"
#include "cpu/base/parallel.h"
#include "cpu/masks/simd/route.h"

namespace mylib::cpu {

// A task is a band of this many rows of the prototypes, on any number of threads.
constexpr int kLossBandRows = 4;

// For masks that do not each have a map of targets. `instances` has the index of each mask's map or, with `overlap`,
// the value that marks its pixels in the only map.
struct SharedTargets {
  const int64_t* instances = nullptr;
  bool overlap = false;

  int64_t map_of(int64_t mask) const { return overlap ? 0 : instances ? instances[mask] : mask; }
};

template <typename T>
struct MaskLossProblem {
  StoredMaps prototypes;
  const T* coefficients;
  const Window* windows;
  StoredMaps targets;  // may be bytes too, which count as 1 unless they are 0
  SharedTargets shared;

  // The masks whose window meets band b are members[first_member[b]] up to members[first_member[b + 1]].
  const int64_t *first_member, *members;
  int64_t most_members;  // of a band
};

template <typename T>
struct MaskLossGradients {
  // Of each mask's loss. If it is null, the targets are themselves the gradient of the logits.
  const T* upstream;

  // Contiguous, or null if not needed.
  T* prototypes;
  T* member_coefficients;  // [members, C], zeroed: each member's share of its mask's gradient
};

template <Isa, typename T>
struct MaskLossKernels {
  // Adds each member's share of its mask's loss to `member_losses`.
  static void forward(const MaskLossProblem<T>& problem, T* member_losses, TaskQueue& tasks);

  static void backward(const MaskLossProblem<T>& problem, const MaskLossGradients<T>& gradients, TaskQueue& tasks);
};

}  // namespace mylib::cpu
