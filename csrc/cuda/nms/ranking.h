// Ranks scores: all of them, or those that pass a threshold, without waiting to learn how many they are.
#pragma once

#include <cstdint>

#include "cuda/base/types.h"

namespace mylib::cuda {

struct Ranking {
  int64_t lists, length;  // both positive; `length` is below 2³²

  // With `counts`, only the scores above the threshold are ranked. Without, all are, and there is one list.
  uint32_t* counts = nullptr;  // [lists]: how many they are. It must start at 0.
  double threshold = 0;

  const void* scores = nullptr;  // [lists, length]
  bool are_double = false;       // or else float
  int64_t* order = nullptr;  // [lists, length]: where the ranked scores are, best first, and equal ones as they came
};

int64_t ranking_workspace_bytes(const Ranking& ranking);

void launch_ranking(Stream stream, const Ranking& ranking, void* workspace);

}  // namespace mylib::cuda
