#pragma once

#include "cuda/assign/anchor_losses.h"
#include "cuda/base/launch.cuh"
#include "cuda/base/maps.cuh"

namespace mylib::cuda {

// Kernels ask this first, so that no bad index is followed.
template <typename T>
__device__ bool is_checked_positive(const AnchorTargets<T>& targets, int64_t at) {
  assert(targets.has_known_match(at) && "matches must be from -1 to the last true box");
  assert(targets.has_known_label(at) && "labels must name a class, and instances a mask");
  return targets.is_positive(at);
}

// Where an anchor's numbers start in the predictions or in their gradient.
__device__ inline int64_t start_of(const Maps& maps, int64_t at) {
  return at / maps.count * maps.image_stride + at % maps.count * maps.map_stride;
}

}  // namespace mylib::cuda
