#pragma once

#include <cstdint>

#include "common/soft_decay.h"
#include "cpu/base/isa.h"
#include "cpu/nms/kd_order.h"

namespace mylib::cpu {

template <Isa, typename T>
struct SoftNmsKernels {
  // Soft NMS among the boxes of one class, whose `scores` are looked up by index and all survive. An improper box must
  // be given as zeros. Reorders `boxes`, writes `picks` in the order of their taking, and returns their number.
  static int64_t select(IndexedBox<T>* boxes, int64_t count, const double* scores, const SoftDecay<T>& decay,
                        int64_t max_output, Contender* picks);
};

}  // namespace mylib::cpu
