#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "cpu/base/isa.h"

namespace mylib::cpu {

// One image's scores as rows of adjacent values. The value at (row, i) is numbered row * row_step + i * value_step.
struct ScoreRows {
  const void* data;
  c10::ScalarType dtype;
  int64_t count, length, stride;
  int64_t row_step, value_step;
};

template <Isa, typename T>
struct ScoreFilterKernels {
  // Writes the numbers of the scores above `threshold`, and of NaN if `or_nan`, and returns how many. `found` has room
  // for all and one more.
  static int64_t find_above(const ScoreRows& rows, T threshold, bool or_nan, uint32_t* found);
};

}  // namespace mylib::cpu
