#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "common/ms_deform_attn.h"
#include "cpu/base/isa.h"
#include "cpu/base/parallel.h"

namespace mylib::cpu {

template <typename T>
struct AttentionProblem {
  AttentionSizes sizes;
  const AttentionLevel* levels;
  c10::ScalarType dtype;  // of every HeadRows
  HeadRows value;
  const T *locations, *weights;

  // A task is one of this many parts of one head of one image: some of its queries in the forward, and some of its
  // levels in the backward, where it then owns their gradient. No sum depends on the cut.
  int64_t parts;
};

template <Isa, typename T>
struct AttentionKernels {
  static void forward(const AttentionProblem<T>& problem, HeadRows output, TaskQueue& tasks);

  static void backward(const AttentionProblem<T>& problem, HeadRows grad, HeadRows grad_value, T* grad_locations,
                       T* grad_weights, TaskQueue& tasks);
};

}  // namespace mylib::cpu
