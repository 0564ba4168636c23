#pragma once

#include "common/reduce.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

constexpr int kReduceThreadBits = 8, kReduceThreads = 1 << kReduceThreadBits;
constexpr int kReduceLoads = 4;  // that a thread has in flight

// How threads share a reduction. A thread loads `pack` adjacent elements at once, and the axis that they lie along
// counts packs. A slot is a position of the kept axes: one result, or a pack of them.
struct ReduceGrid {
  ReduceAxis axes[64];  // the kept ones and then the reduced ones; no tensor has room for more of size 2
  int kept_axes, reduced_axes;
  int64_t slots, positions;  // of the kept and of the reduced axes

  int pack;
  bool runs_inside;         // packs lie along a reduced axis, and adjacent threads share a slot
  ReduceOffsets pack_step;  // between the elements of a pack

  int worker_bits;    // 2^worker_bits threads of a block share a slot
  int64_t parts;      // the blocks that share a slot; if several, they combine their totals by integer atomics
  int64_t part_size;  // in positions

  MYLIB_HOST_DEVICE int workers() const { return 1 << worker_bits; }
  MYLIB_HOST_DEVICE int slot_bits() const { return kReduceThreadBits - worker_bits; }  // for the slots of a block
  MYLIB_HOST_DEVICE int64_t tiles() const { return ((slots - 1) >> slot_bits()) + 1; }
  MYLIB_HOST_DEVICE int64_t tasks() const { return tiles() * parts; }
};

// `totals` is needed for several parts. It has an entry for each result, which starts at the lowest key or at 0 ties.
template <typename Key>
void launch_reduce(Stream stream, const ReduceGrid& grid, Ranking<Key> ranking, const Key* input, Key* result,
                   int64_t* totals);

template <typename Key>
struct ReduceGradientData {
  const Key *grad, *input, *result;
  Key* grad_input;
  int64_t* totals;
};

template <typename Key>
void launch_reduce_backward(Stream stream, const ReduceGrid& grid, Ranking<Key> ranking, Dtype dtype,
                            const ReduceGradientData<Key>& data);

}  // namespace mylib::cuda
