#pragma once

#include <cstdint>

#include "common/soft_decay.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

struct SoftNmsBuffers {
  int64_t count, max_output;
  const int64_t* labels;  // may be null
  double* scores;         // [count], overwritten
  int64_t* indices;       // [max_output]
  double* lowered;        // [max_output]
  int64_t* taken;
};

template <typename T>
void launch_soft_nms(Stream stream, const Box<T>* boxes, const SoftDecay<T>& decay, const SoftNmsBuffers& buffers);

}  // namespace mylib::cuda
