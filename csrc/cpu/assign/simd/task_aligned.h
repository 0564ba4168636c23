#pragma once

#include <cstdint>

#include "cpu/base/isa.h"

namespace mylib::cpu {

// Pairs of a true box and an anchor's prediction, with each column in a row of its own.
template <typename T>
struct PairBatch {
  static constexpr int64_t kCapacity = 64;

  T truth[5][kCapacity] = {}, boxes[5][kCapacity] = {}, scores[kCapacity] = {};
  T overlaps[kCapacity], metrics[kCapacity];
};

template <Isa, typename T>
struct AlignmentKernels {
  // Fills in the overlaps and metrics of the first `count` pairs.
  static void measure(PairBatch<T>& pairs, int64_t count, bool rotated, T alpha, T beta);
};

}  // namespace mylib::cpu
