#pragma once

#include <cstdint>

#include "cpu/base/isa.h"
#include "cpu/base/parallel.h"

namespace mylib::cpu {

template <typename Cost>
struct AssignmentBatch {
  const Cost* costs;      // [problems, queries, targets]
  const int64_t* counts;  // how many targets of each problem take part
  const int64_t* order;   // the problem of each task
  int64_t queries, targets;
  int64_t* matches;  // [problems, targets]
};

template <Isa, typename Cost>
struct LinearAssignmentKernels {
  // Solves problems until the queue is empty.
  static void solve(const AssignmentBatch<Cost>& batch, TaskQueue& queue);
};

}  // namespace mylib::cpu
