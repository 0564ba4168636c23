#pragma once

#include <cstdint>

#include "common/task_aligned.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// Each array but `regions` is [images, anchors].
template <typename T>
struct Assignment {
  TaskAligned<T> problem;
  const void* scores;
  Dtype score_dtype;
  Region<T>* regions;          // [images, objects]
  unsigned long long* claims;  // how many; it starts at 0
  int64_t* owners;
  T *overlaps, *metrics;
  int64_t* matches;  // starts as the background
  T* weights;        // starts at 0
};

template <typename T>
void launch_assignment(Stream stream, const Assignment<T>& assignment);

}  // namespace mylib::cuda
