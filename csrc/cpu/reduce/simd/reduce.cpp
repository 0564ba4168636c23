// These are plain integer loops, which the compiler vectorises for each instruction set: at::vec has no NEON integer
// vectors in the oldest supported torch. Each function runs along whichever axis of the block is adjacent in memory.
// Rows shorter than a vector go to short_runs.h, and on AVX2 long runs of doubles are compared as doubles.
#include "cpu/reduce/simd/reduce.h"

#include <c10/util/bit_cast.h>

#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/vec.h"

#if defined(__GNUC__)
#include "cpu/reduce/simd/short_runs.h"
#endif

namespace mylib::cpu {
namespace {

// Steps of the run that are combined in registers before the lanes' totals are touched.
constexpr int kStepsAtOnce = 4;
constexpr int kStripsPrefetched = 8;

template <typename Key>
constexpr int64_t kStrip = 4 * kLanes<Key>;

template <typename T>
C10_ALWAYS_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
C10_ALWAYS_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

bool has_adjacent_lanes(const ReduceBlock& block) {
  return block.lanes.stride.input == 1 && (block.lanes.size >= 8 || block.lanes.size >= block.run.size);
}

bool has_adjacent_runs(const ReduceBlock& block) {
  return block.run.stride.input == 1 && block.run.size >= 4;
}

// Calls `visit(lane, step)` for the whole block, with the longer axis innermost.
template <typename Visit>
C10_ALWAYS_INLINE void for_each_entry(int64_t lanes, int64_t steps, Visit visit) {
  if (lanes >= steps) {
    for (int64_t step = 0; step < steps; ++step) {
      for (int64_t lane = 0; lane < lanes; ++lane) visit(lane, step);
    }
  } else {
    for (int64_t lane = 0; lane < lanes; ++lane) {
      for (int64_t step = 0; step < steps; ++step) visit(lane, step);
    }
  }
}

// What is left of a Ranking for integers.
template <typename Key>
struct IntegerRanking {
  Key flip;
  Key key(Key bits) const { return bits ^ flip; }
  Key bits(Key key) const { return key ^ flip; }
};

template <typename Key, typename Body>
C10_ALWAYS_INLINE void with_cheapest_order(Ranking<Key> ranking, Body body) {
  if constexpr (sizeof(Key) > 1) {
    if (ranking.magnitude != 0) return body(ranking);
  }
  body(IntegerRanking<Key>{ranking.flip});
}

// For a run of at most `kSteps`. Past its end the last step repeats, which changes no maximum.
template <int kSteps, typename Order, typename Key>
void reduce_planes(Order order, ReduceBlock block, const Key* input, Key* __restrict result) {
  const Key* planes[kSteps];
  for (int step = 0; step < kSteps; ++step) {
    planes[step] = input + smaller<int64_t>(step, block.run.size - 1) * block.run.stride.input;
  }
  for (int64_t lane = 0; lane < block.lanes.size; ++lane) {
    Key key = order.key(planes[0][lane]);
    for (int step = 1; step < kSteps; ++step) key = larger(key, order.key(planes[step][lane]));
    result[lane] = order.bits(key);
  }
}

// The same as `order.key`. With AVX2, one blend on the sign takes the place of three operations.
template <typename Order, typename Key>
C10_ALWAYS_INLINE Key key_by_blend(Order order, Key bits) {
  if constexpr (std::is_same_v<Order, Ranking<Key>> && sizeof(Key) >= 4 && kIsa == Isa::kAvx2) {
    using Unsigned = std::make_unsigned_t<Key>;
    return Unsigned(bits ^ (bits < 0 ? order.magnitude ^ order.flip : order.flip)) - Unsigned(order.nan_count);
  } else {
    return order.key(bits);
  }
}

// Not inlined, or GCC jams the caller's loop into this one and then fails to vectorise it.
template <int kSteps, typename Order, typename Key>
C10_NOINLINE void fold_steps(Order order, const Key* input, int64_t stride, int64_t lanes, Key* __restrict best) {
  const auto fold = [&](int64_t lane) {
    Key key = best[lane];
    for (int step = 0; step < kSteps; ++step) key = larger(key, key_by_blend(order, input[step * stride + lane]));
    best[lane] = key;
  };
  int64_t first = 0;
  for (; kSteps == kStepsAtOnce && first + kStrip<Key> <= lanes; first += kStrip<Key>) {
    // The hardware would find each of the next call's rows only after several misses. It then follows them unaided.
    if (first < kStripsPrefetched * kStrip<Key>) {
      for (int step = 0; step < kSteps; ++step) prefetch(input + first, (kSteps + step) * stride, kStrip<Key>);
    }
#pragma omp simd
    for (int64_t i = 0; i < kStrip<Key>; ++i) fold(first + i);
  }
  for (; first < lanes; ++first) fold(first);
}

template <typename Order, typename Key>
void fold_across_lanes(Order order, ReduceBlock block, const Key* input, Key* best) {
  const int64_t steps = block.run.size, stride = block.run.stride.input;
  int64_t step = 0;
  for (; step + kStepsAtOnce <= steps; step += kStepsAtOnce) {
    fold_steps<kStepsAtOnce>(order, input + step * stride, stride, block.lanes.size, best);
  }
  for (; step < steps; step += 2) {  // a last single step is taken twice, which changes no maximum
    fold_steps<2>(order, input + step * stride, step + 1 < steps ? stride : 0, block.lanes.size, best);
  }
}

// Two halves that overlap just enough to be whole vectors leave no remainder.
template <typename Order, typename Key>
C10_ALWAYS_INLINE Key fold_by_halves(Order order, const Key* run, int64_t length, Key best) {
  const int64_t span = smaller(round_up((length + 1) / 2, kLanes<Key>), length);
  const Key* back = run + length - span;
  for (int64_t i = 0; i < span; ++i) best = larger(best, larger(order.key(run[i]), order.key(back[i])));
  return best;
}

// One stream through memory, into maxima that do not wait for each other.
template <typename Order, typename Key>
C10_NOINLINE Key fold_by_strips(Order order, const Key* run, int64_t length, Key best) {
  alignas(64) Key strip[kStrip<Key>];
  for (int64_t i = 0; i < kStrip<Key>; ++i) strip[i] = order.key(run[length - kStrip<Key> + i]);
  for (int64_t start = 0; start + kStrip<Key> < length; start += kStrip<Key>) {
    prefetch(run + start, 2048 / sizeof(Key), kStrip<Key>);  // the hardware's own stops at each page
#pragma omp simd
    for (int64_t i = 0; i < kStrip<Key>; ++i) strip[i] = larger(strip[i], order.key(run[start + i]));
  }
#pragma omp simd reduction(max : best)
  for (int64_t i = 0; i < kStrip<Key>; ++i) best = larger(best, strip[i]);
  return best;
}

// Half the work of a key for each element. As integers, the float furthest from zero on the wanted side is an extreme
// under one signedness, the nearest on the other side is the opposite extreme, and a NaN of either sign is a maximum.
template <typename Compared, typename Key>
C10_NOINLINE Key best_of_raw_extremes(Ranking<Key> ranking, const Key* run, int64_t length) {
  using Unsigned = std::make_unsigned_t<Key>;
  constexpr int64_t kWidth = 2 * kLanes<Key>;
  alignas(64) Key positive[kWidth], negative[kWidth], nearest[kWidth];
  for (int64_t i = 0; i < kWidth; ++i) positive[i] = negative[i] = nearest[i] = run[i];
  const auto take = [&](const Key* values) C10_ALWAYS_INLINE_ATTRIBUTE {
#pragma omp simd
    for (int64_t i = 0; i < kWidth; ++i) {
      positive[i] = larger(positive[i], values[i]);
      negative[i] = larger<Unsigned>(negative[i], values[i]);
      nearest[i] = smaller<Compared>(nearest[i], values[i]);
    }
  };
#pragma GCC unroll 2
  for (int64_t start = kWidth; start + kWidth < length; start += kWidth) take(run + start);
  take(run + length - kWidth);  // last, since a jump ahead would break the hardware's prefetching
  Key best = Ranking<Key>::kLowest;
#pragma omp simd reduction(max : best)
  for (int64_t i = 0; i < kWidth; ++i) {
    best = larger(best, larger(ranking.key(positive[i]), larger(ranking.key(negative[i]), ranking.key(nearest[i]))));
  }
  return best;
}

// Before AVX-512 only doubles, and not their 64-bit keys, have an instruction for the extremes. It cannot rank NaN or
// the two zeros, so a run that may hold a NaN, or whose extreme is 0, gives 0.
template <bool kLargest>
C10_NOINLINE double extreme_of_doubles(const double* run, int64_t length) {
  using V = Vec<double>;
  const auto better = [](auto a, auto b) { return kLargest ? greater(a, b) : lesser(a, b); };
  V best[4], sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = best[i] = V::loadu(run + length - (i + 1) * V::size());
  for (int64_t start = 0; start + 4 * V::size() < length; start += 4 * V::size()) {
    prefetch(run + start, 2048 / sizeof(double), 4 * V::size());
    for (int i = 0; i < 4; ++i) {
      const V values = V::loadu(run + start + i * V::size());
      best[i] = better(best[i], values), sums[i] = sums[i] + values;
    }
  }
  double extremes[V::size()], totals[V::size()];
  better(better(best[0], best[1]), better(best[2], best[3])).store(extremes);
  ((sums[0] + sums[1]) + (sums[2] + sums[3])).store(totals);
  for (int i = 1; i < V::size(); ++i) extremes[0] = better(extremes[0], extremes[i]), totals[0] += totals[i];
  return totals[0] == totals[0] ? extremes[0] : 0;
}

template <typename Order, typename Key>
void fold_along_runs(Order order, ReduceBlock block, const Key* input, Key* __restrict best) {
  const int64_t length = block.run.size;
  for (int64_t lane = 0; lane < block.lanes.size; ++lane) {
    const Key* run = input + lane * block.lanes.stride.input;
    // The others have no instruction for these extremes.
    if constexpr (std::is_same_v<Order, Ranking<Key>> && sizeof(Key) < 8 && kIsa != Isa::kBaseline) {
      if (length >= 8 * kStrip<Key>) {
        const Key key = order.flip ? best_of_raw_extremes<std::make_unsigned_t<Key>>(order, run, length)
                                   : best_of_raw_extremes<Key>(order, run, length);
        if (key < order.first_nan()) {  // which of several NaNs wins must not depend on where runs are cut
          best[lane] = larger(best[lane], key);
          continue;
        }
      }
    }
    if constexpr (std::is_same_v<Order, Ranking<Key>> && sizeof(Key) == 8 && kIsa == Isa::kAvx2) {
      const auto find = order.flip ? extreme_of_doubles<false> : extreme_of_doubles<true>;
      if (const double extreme = length >= 2 * kStrip<Key> ? find(reinterpret_cast<const double*>(run), length) : 0) {
        best[lane] = larger(best[lane], order.key(c10::bit_cast<Key>(extreme)));
        continue;
      }
    }
    best[lane] = length >= 4 * kStrip<Key> ? fold_by_strips(order, run, length, best[lane])
                                           : fold_by_halves(order, run, length, best[lane]);
  }
}

template <typename Key>
bool try_short_runs(Ranking<Key> ranking, const ReduceBlock& block, const Key* input, Key* target, bool writes_values) {
#if defined(__GNUC__)
  if (ShortRuns<Key>::suit(block)) {
    with_cheapest_order(ranking, [&](auto order) {
      constexpr bool kFloating = std::is_same_v<decltype(order), Ranking<Key>>;
      ShortRuns<Key>::template reduce<kFloating>(ranking, block, input, target, writes_values);
    });
    return true;
  }
#endif
  return false;
}

template <int kSteps, typename Key>
C10_NOINLINE void count_steps(Ranking<Key> ranking, const Key* input, int64_t stride, int64_t lanes, const Key* cutoff,
                              int64_t* __restrict ties) {
  for (int64_t lane = 0; lane < lanes; ++lane) {
    Key found = 0;
    for (int step = 0; step < kSteps; ++step) found += ranking.key(input[step * stride + lane]) >= cutoff[lane];
    ties[lane] += found;
  }
}

template <typename Key>
int64_t count_in_run(Ranking<Key> ranking, const Key* run, int64_t length, Key cutoff) {
  constexpr int64_t kPiece = 1 << 14;  // its count fits the narrowest key, so vectors need no widening
  int64_t ties = 0;
  for (int64_t begin = 0; begin < length; begin += kPiece) {
    Key found = 0;
    for (int64_t i = begin, end = smaller(begin + kPiece, length); i < end; ++i) found += ranking.key(run[i]) >= cutoff;
    ties += found;
  }
  return ties;
}

}  // namespace

template <Isa isa, typename Key>
void ReduceKernels<isa, Key>::fold(Ranking<Key> ranking, const ReduceBlock& block, const Key* input,
                                   Key* __restrict best) {
  if (has_adjacent_lanes(block)) {
    return with_cheapest_order(ranking, [&](auto order) { fold_across_lanes(order, block, input, best); });
  }
  if (try_short_runs(ranking, block, input, best, /*writes_values=*/false)) return;
  if (has_adjacent_runs(block)) {
    return with_cheapest_order(ranking, [&](auto order) { fold_along_runs(order, block, input, best); });
  }
  const int64_t lane_stride = block.lanes.stride.input, stride = block.run.stride.input;
  for_each_entry(block.lanes.size, block.run.size, [&](int64_t lane, int64_t step) {
    best[lane] = larger(best[lane], ranking.key(input[lane * lane_stride + step * stride]));
  });
}

template <Isa isa, typename Key>
bool ReduceKernels<isa, Key>::try_one_pass(Ranking<Key> ranking, const ReduceBlock& block, const Key* input,
                                           Key* result) {
  if (block.lanes.stride.result != 1) return false;
  if (block.lanes.stride.input != 1 || block.run.size > 8) {
    return try_short_runs(ranking, block, input, result, /*writes_values=*/true);
  }
  with_cheapest_order(ranking, [&](auto order) {
    if (block.run.size <= 2) return reduce_planes<2>(order, block, input, result);
    if (block.run.size == 3) return reduce_planes<3>(order, block, input, result);
    if (block.run.size == 4) return reduce_planes<4>(order, block, input, result);
    if (block.run.size <= 6) return reduce_planes<6>(order, block, input, result);
    reduce_planes<8>(order, block, input, result);
  });
  return true;
}

template <Isa isa, typename Key>
void ReduceKernels<isa, Key>::store(Ranking<Key> ranking, const ReduceAxis& lanes, const Key* best,
                                    Key* __restrict result) {
  const int64_t count = lanes.size, stride = lanes.stride.result;
  if (stride == 1) {
    for (int64_t lane = 0; lane < count; ++lane) result[lane] = ranking.bits(best[lane]);
  } else {
    for (int64_t lane = 0; lane < count; ++lane) result[lane * stride] = ranking.bits(best[lane]);
  }
}

template <Isa isa, typename Key>
void ReduceGradientKernels<isa, Key>::count(Ranking<Key> ranking, const ReduceBlock& block, const Key* input,
                                            const Key* cutoff, int64_t* __restrict ties) {
  const int64_t lanes = block.lanes.size, steps = block.run.size;
  const int64_t lane_stride = block.lanes.stride.input, stride = block.run.stride.input;
  if (has_adjacent_lanes(block)) {
    int64_t step = 0;
    for (; step + kStepsAtOnce <= steps; step += kStepsAtOnce) {
      count_steps<kStepsAtOnce>(ranking, input + step * stride, stride, lanes, cutoff, ties);
    }
    for (; step < steps; ++step) count_steps<1>(ranking, input + step * stride, stride, lanes, cutoff, ties);
  } else if (has_adjacent_runs(block)) {
    for (int64_t lane = 0; lane < lanes; ++lane) {
      ties[lane] += count_in_run(ranking, input + lane * lane_stride, steps, cutoff[lane]);
    }
  } else {
    for_each_entry(lanes, steps, [&](int64_t lane, int64_t step) {
      ties[lane] += ranking.key(input[lane * lane_stride + step * stride]) >= cutoff[lane];
    });
  }
}

template <Isa isa, typename Key>
void ReduceGradientKernels<isa, Key>::spread(Ranking<Key> ranking, const ReduceBlock& block, const Key* input,
                                             const Key* cutoff, const Key* share, Key* __restrict grad_input) {
  const int64_t lanes = block.lanes.size, steps = block.run.size;
  const ReduceOffsets across = block.lanes.stride, along = block.run.stride;
  const auto write = [&](int64_t lane, int64_t source, int64_t target) {
    grad_input[target] = share[lane] & -static_cast<Key>(ranking.key(input[source]) >= cutoff[lane]);
  };
  if (has_adjacent_lanes(block) && across.grad_input == 1) {
    for (int64_t step = 0; step < steps; ++step) {
      for (int64_t lane = 0; lane < lanes; ++lane)
        write(lane, step * along.input + lane, step * along.grad_input + lane);
    }
  } else if (has_adjacent_runs(block) && along.grad_input == 1) {
    for (int64_t lane = 0; lane < lanes; ++lane) {
      for (int64_t step = 0; step < steps; ++step)
        write(lane, lane * across.input + step, lane * across.grad_input + step);
    }
  } else {
    for_each_entry(lanes, steps, [&](int64_t lane, int64_t step) {
      write(lane, lane * across.input + step * along.input, lane * across.grad_input + step * along.grad_input);
    });
  }
}

template struct ReduceKernels<kIsa, int8_t>;
template struct ReduceKernels<kIsa, int16_t>;
template struct ReduceKernels<kIsa, int32_t>;
template struct ReduceKernels<kIsa, int64_t>;
template struct ReduceGradientKernels<kIsa, int16_t>;
template struct ReduceGradientKernels<kIsa, int32_t>;
template struct ReduceGradientKernels<kIsa, int64_t>;

}  // namespace mylib::cpu
