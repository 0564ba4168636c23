// One pass over the logits for the loss, and one more for a gradient, which recomputes what it needs.
//
// Whole vectors of the computed type are read and written in place. Half types and the last, partial block go through
// buffers that fit the first-level cache, so one loop serves every dtype. Nearly all of a detector's logits
// are easy negatives, and a vector of those takes a short cut. Options that differ between elements are spread
// into buffers too, and have a plain loop of their own.
#include "cpu/boxes/simd/focal_loss.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <numeric>

#include "cpu/base/simd/lanes.h"
#include "cpu/base/simd/logistic.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/boxes/simd/box_lanes.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kBlock = 512;

template <typename T>
bool is_direct(const FocalArray& array, int64_t count) {
  return count == kBlock && array.dtype == c10::CppTypeToScalarType<T>::value;
}

// Returns `count` values, followed by zeros up to a whole vector.
template <typename T>
const T* read(const FocalArray& array, int64_t begin, int64_t count, T* buffer) {
  if (is_direct<T>(array, count)) return static_cast<const T*>(array.data) + begin;
  with_stored_type<T>(array.dtype, [&](auto stored) {
    convert_row<T>(buffer, static_cast<const decltype(stored)*>(array.data) + begin, count);
  });
  std::fill(buffer + count, buffer + round_up(count, kLaneCount<T>), T(0));
  return buffer;
}

// An easy negative has a target of 0 and a logit from -28 to -1. With a gamma of 2, its loss and its slope are the cube
// of its odds times a smooth function of them, so they need no logarithm and no division.
template <FocalPart kPart>
struct EasyNegatives {
  using V = Vec<float>;
  static constexpr float kLowest = -28, kHighest = -1, kMiddle = (kLowest + kHighest) / 2;

  static bool fill(V logits, V targets) {
    const V easy = abs_of(logits - V(kMiddle)) < V(kHighest - kMiddle);
    return (true_lanes(easy) & true_lanes(targets == V(0))) == (1u << V::size()) - 1;
  }

  // The coefficients interpolate log(1 + e) / (e (1 + e)²) and (1 + 2 log(1 + e) / e) / (1 + e)³ at Chebyshev points.
  // Other logits give a harmless value.
  static V unweighted(V logits) {
    const V odds = Logistic<V>::exp_of_moderate(greater(logits, V(kLowest))), cube = odds * odds * odds;
    if constexpr (kPart == FocalPart::kLoss) {
      return cube * polynomial(odds, {-3.60712f, 8.21358853f, -9.69207292f, 8.47111722f, -6.39640376f, 4.33243203f,
                                      -2.49998448f, 0.999999956f});
    }
    return cube * polynomial(odds, {-31.2165904f, 68.0777994f, -74.7853724f, 58.6590863f, -38.3027719f, 21.6579242f,
                                    -9.99984971f, 2.99999957f});
  }
};

// The steps of a hard vector have loops of their own. In one, it would be a chain too long to overlap with the next.
template <FocalPart kPart, bool kSquare, typename T>
MYLIB_FLATTEN void compute(const FocalOptions options, const T* logits, const T* targets, T scale, int64_t count,
                           T* output) {
  using Loss = FocalLoss<Lanes<T>, kSquare>;
  alignas(64) T odds[kBlock], softplus[kBlock];
  int64_t hard[kBlock / kLaneCount<T>], hard_count = 0;
  const Lanes<T> negative_scale(static_cast<T>(options.negative_weight) * scale);
  for (int64_t i = 0; i < count; i += kLaneCount<T>) {
    prefetch(logits, kBlock + i, 1);
    prefetch(targets, kBlock + i, 1);
    const Lanes<T> some = load_lanes(logits + i);
    hard[hard_count] = i;
    if constexpr (kSquare && std::is_same_v<Lanes<T>, Vec<float>>) {
      if constexpr (kPart != FocalPart::kLoss) prefetch(output, kBlock + i, 1);
      store_lanes(output + i, negative_scale * EasyNegatives<kPart>::unweighted(some));
      hard_count += !EasyNegatives<kPart>::fill(some, load_lanes(targets + i));  // a branch would be mispredicted
    } else {
      ++hard_count;
    }
  }
  const c10::ArrayRef<int64_t> hard_vectors(hard, hard_count);
  for (const int64_t i : hard_vectors) store_lanes(odds + i, Loss::odds_of(load_lanes(logits + i)));
  for (const int64_t i : hard_vectors) {
    store_lanes(softplus + i, Logistic<Lanes<T>>::log1p_of_fraction(load_lanes(odds + i)));
  }
  for (const int64_t i : hard_vectors) {
    const Loss loss(load_lanes(logits + i), load_lanes(targets + i), load_lanes(odds + i), load_lanes(softplus + i),
                    options);
    if constexpr (kPart == FocalPart::kLoss) {
      store_lanes(output + i, loss.value());
    } else {
      store_lanes(output + i,
                  Lanes<T>(scale) * (kPart == FocalPart::kLogitGradient ? loss.logit_slope() : loss.target_slope()));
    }
  }
}

template <typename T>
auto loop_for(FocalPart part, bool square) {
  if (part == FocalPart::kTargetGradient) return compute<FocalPart::kTargetGradient, false, T>;
  if (part == FocalPart::kLoss)
    return square ? compute<FocalPart::kLoss, true, T> : compute<FocalPart::kLoss, false, T>;
  return square ? compute<FocalPart::kLogitGradient, true, T> : compute<FocalPart::kLogitGradient, false, T>;
}

// Writes the values of the `count` elements from `begin` on, followed by zeros up to a whole vector.
template <typename T>
void spread(const FocalOptionList& list, int64_t begin, int64_t count, T* buffer) {
  const int64_t run = list.count == 1 ? begin + count : list.run;
  for (int64_t done = 0, position = begin / run % list.count; done < count; position %= list.count) {
    const int64_t length = lesser(count - done, run == 1 ? list.count - position : run - (begin + done) % run);
    if (run == 1) {
      std::copy_n(list.values + position, length, buffer + done);
    } else {
      std::fill_n(buffer + done, length, static_cast<T>(list.values[position]));
    }
    done += length, position += run == 1 ? length : 1;
  }
  std::fill(buffer + count, buffer + round_up(count, kLaneCount<T>), T(0));
}

template <bool kSquare, typename T>
MYLIB_FLATTEN void compute_by_lists(const FocalProblem& problem, FocalPart part, const T* logits, const T* targets,
                                    int64_t begin, int64_t count, T* output) {
  using V = Lanes<T>;
  alignas(64) T alphas[kBlock], gammas[kBlock];
  spread(problem.alpha, begin, count, alphas);
  spread(problem.gamma, begin, count, gammas);
  for (int64_t i = 0; i < count; i += kLaneCount<T>) {
    const FocalLoss<V, kSquare, V> loss(load_lanes(logits + i), load_lanes(targets + i),
                                        focal_options(load_lanes(alphas + i), load_lanes(gammas + i)));
    store_lanes(output + i, V(static_cast<T>(problem.scale)) * loss.part(part));
  }
}

template <typename T>
double sum_of_block(T* values, int64_t count) {
  constexpr int64_t kQuarter = kBlock / 4;
  std::fill(values + count, values + kBlock, T(0));
  Lanes<T> sums(0);
  for (const T* at = values; at < values + kQuarter; at += kLaneCount<T>) {
    sums = sums + ((load_lanes(at) + load_lanes(at + kQuarter)) +
                   (load_lanes(at + 2 * kQuarter) + load_lanes(at + 3 * kQuarter)));
  }
  store_lanes(values, sums);
  return std::accumulate(values, values + kLaneCount<T>, 0.0);
}

}  // namespace

template <Isa isa, typename T>
double FocalKernels<isa, T>::run(const FocalProblem& problem, FocalPart part, int64_t begin, int64_t end) {
  const auto loop = loop_for<T>(part, problem.options.gamma == 2);
  alignas(64) T first[kBlock], second[kBlock], results[kBlock];
  double sum = 0;
  for (int64_t at = begin; at < end; at += kBlock) {
    const int64_t count = lesser(kBlock, end - at);
    T* output = is_direct<T>(problem.output, count) ? static_cast<T*>(problem.output.data) + at : results;
    const T *logits = read(problem.logits, at, count, first), *targets = read(problem.targets, at, count, second);
    if (problem.is_uniform() && !is_of_option(part)) {
      loop(problem.options, logits, targets, static_cast<T>(problem.scale), count, output);
    } else if (problem.gamma.count == 1 && *problem.gamma.values == 2) {
      compute_by_lists<true>(problem, part, logits, targets, at, count, output);
    } else {
      compute_by_lists<false>(problem, part, logits, targets, at, count, output);
    }
    if (problem.upstream.data) {
      const T* upstream = read(problem.upstream, at, count, first);
      for (int64_t i = 0; i < count; ++i) output[i] *= upstream[i];
    }
    if (!problem.output.data) {
      sum += sum_of_block(results, count);
    } else if (output == results) {
      with_stored_type<T>(problem.output.dtype, [&](auto stored) {
        convert_row<T>(static_cast<decltype(stored)*>(problem.output.data) + at, results, count);
      });
    }
  }
  return sum;
}

template struct FocalKernels<kIsa, float>;
template struct FocalKernels<kIsa, double>;

}  // namespace mylib::cpu
