// Ranks the scores that pass a threshold, without sorting the others and without waiting to learn how many they are.
#pragma once

#include <cstdint>

#include "cuda/base/types.h"

namespace mylib::cuda {

struct Ranking {
  int64_t lists, length;  // both positive; `length` is below 2³²
  const void* scores;     // [lists, length]
  bool are_double;        // or else float
  double threshold;

  int64_t* order;    // [lists, length]: where those above the threshold are, best first, and equal ones as they came
  uint32_t* counts;  // [lists]: how many they are. It must start at 0.
};

int64_t ranking_workspace_bytes(const Ranking& ranking);

void launch_ranking(Stream stream, const Ranking& ranking, void* workspace);

}  // namespace mylib::cuda
