#include "cpu/assign/simd/task_aligned.h"

#include "common/task_aligned.h"
#include "cpu/base/simd/vec.h"

namespace mylib::cpu {

template <Isa isa, typename T>
void AlignmentKernels<isa, T>::measure(PairBatch<T>& pairs, int64_t count, bool rotated, T alpha, T beta) {
  using V = Vec<T>;
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    V truth[5], box[5];
    for (int column = 0; column < 5; ++column) {
      truth[column] = V::loadu(pairs.truth[column] + i);
      box[column] = V::loadu(pairs.boxes[column] + i);
    }
    const V overlap = alignment_overlap(truth, box, rotated);
    overlap.store(pairs.overlaps + i);
    alignment_metric(V::loadu(pairs.scores + i), overlap, alpha, beta).store(pairs.metrics + i);
  }
}

template struct AlignmentKernels<kIsa, float>;
template struct AlignmentKernels<kIsa, double>;

}  // namespace mylib::cpu
