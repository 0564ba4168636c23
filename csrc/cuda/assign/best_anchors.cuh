#pragma once

#include "common/task_aligned.h"
#include "cuda/base/collective.cuh"

namespace mylib::cuda {

// Calls `take(rank)` on every thread for each of the best `count` anchors, in order. The whole block must call it. Each
// thread offers the best of its own anchors that has not been taken yet, and looks for another when that one is.
template <typename T, typename MetricOf, typename Take>
__device__ void for_each_best(int64_t count, int64_t anchors, MetricOf metric_of, Take take) {
  const Rank<T> before_all{T(NAN), -1}, after_all{T(-INFINITY), anchors};
  Rank<T> last = before_all, offer = before_all;
  for (int64_t taken = 0; taken < count; ++taken) {
    if (offer.anchor == last.anchor) {
      offer = after_all;
      for (int64_t anchor = threadIdx.x; anchor < anchors; anchor += blockDim.x) {
        const Rank<T> rank{metric_of(anchor), anchor};
        if (last.precedes(rank) && rank.precedes(offer)) offer = rank;
      }
    }
    last = block_reduce(offer, [](Rank<T> one, Rank<T> other) { return one.precedes(other) ? one : other; });
    take(last);
  }
}

}  // namespace mylib::cuda
