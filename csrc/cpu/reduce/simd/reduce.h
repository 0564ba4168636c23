#pragma once

#include <cstdint>

#include "common/reduce.h"
#include "cpu/base/isa.h"

namespace mylib::cpu {

// A two-dimensional piece of the input: each of the `lanes` is reduced along `run`.
struct ReduceBlock {
  ReduceAxis lanes, run;
};

// Tensors are given as the bits of their elements, from the block's first. The other arrays have an entry a lane.
template <Isa, typename Key>
struct ReduceKernels {
  // Raises `best` to the largest key of each lane.
  static void fold(Ranking<Key> ranking, const ReduceBlock& block, const Key* input, Key* best);

  // Does `fold` and `store` in one pass, if the runs are so short that it pays. Otherwise returns false.
  static bool try_one_pass(Ranking<Key> ranking, const ReduceBlock& block, const Key* input, Key* result);

  // Writes the values that the keys `best` stand for.
  static void store(Ranking<Key> ranking, const ReduceAxis& lanes, const Key* best, Key* result);
};

template <Isa, typename Key>
struct ReduceGradientKernels {
  // Adds to `ties` how many keys of each lane reach its `cutoff`.
  static void count(Ranking<Key> ranking, const ReduceBlock& block, const Key* input, const Key* cutoff, int64_t* ties);

  // Writes the lane's `share` where a key reaches `cutoff`, and 0 elsewhere.
  static void spread(Ranking<Key> ranking, const ReduceBlock& block, const Key* input, const Key* cutoff,
                     const Key* share, Key* grad_input);
};

}  // namespace mylib::cpu
