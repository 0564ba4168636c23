#pragma once

#include <cstdint>

#include "cuda/base/types.h"

namespace mylib::cuda {

struct AssignmentBatch {
  const void* costs;  // [problems, targets, queries]
  bool is_double;
  const int64_t* counts;  // null if every target takes part
  int64_t problems;
  int queries, targets;
  char* workspace;   // assignment_workspace_bytes() for each problem
  int64_t* matches;  // [problems, targets]
};

int64_t assignment_workspace_bytes(int queries, int targets);

void launch_linear_assignment(Stream stream, const AssignmentBatch& batch);

}  // namespace mylib::cuda
