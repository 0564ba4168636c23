#pragma once

#include <cstdint>

#include "common/box_pairs.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

// Some of the boxes of one list.
struct BoxSpan {
  int64_t begin, count;
};

constexpr int64_t kMostTileRows = 256, kMostTileColumns = 512;

template <Isa, typename T>
struct PairKernels {
  // Fills a tile of one matrix of the batch. `values` is its first element, and its rows are `stride` apart.
  static void tile(const Pairs& pairs, int64_t entry, BoxSpan rows, BoxSpan columns, T* values, int64_t stride);

  // Fills `values[0]` on with the values of some paired rows.
  static void paired(const Pairs& pairs, BoxSpan rows, T* values);

  // Fills the gradient of some of one side's boxes.
  static void gradient(const Pairs& pairs, const PairGradient& wanted, int64_t entry, BoxSpan boxes);
};

}  // namespace mylib::cpu
