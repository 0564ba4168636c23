#pragma once

#include <cstdint>

#include "common/dynamic_k.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// Each array is [images, anchors], and none needs a value to start with.
template <typename T>
struct DynamicAssignment {
  DynamicK<T> problem;
  T* backgrounds;
  unsigned long long* claims;  // how many
  int64_t* matches;
  T* ious;
};

template <typename T>
void launch_dynamic_assignment(Stream stream, const DynamicAssignment<T>& assignment);

}  // namespace mylib::cuda
