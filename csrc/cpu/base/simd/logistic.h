// common/logistic.h for vectors of floats, to a few units in the last place. The coefficients interpolate at
// Chebyshev points.
#pragma once

#include "common/logistic.h"
#include "cpu/base/simd/vec.h"

namespace mylib {

// The highest power comes first.
template <typename V, int N>
C10_ALWAYS_INLINE V polynomial(V x, const float (&coefficients)[N]) {
  V sum(coefficients[0]);
  for (int i = 1; i < N; ++i) sum = fmadd(sum, x, V(coefficients[i]));
  return sum;
}

template <>
struct Logistic<at::vec::Vectorized<float>> {
  using V = at::vec::Vectorized<float>;

  // For an x whose result is a normal number.
  static C10_ALWAYS_INLINE V exp_of_moderate(V x) {
    constexpr float kLog2E = 1.44269504f;
    constexpr double kLn2 = 0.6931471805599453;
    // Adding this rounds to an integer, and leaves it in the low bits with an exponent's bias.
    constexpr float kRounder = 12582912 + 127;
    const V rounded = fmadd(x, V(kLog2E), V(kRounder)), power = rounded - V(kRounder);
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    const V rest = fmadd(power, V(-kLn2), x);
#else
    // An unfused product rounds, unless its factors are short.
    constexpr float kShortLn2 = 355.0f / 512;
    const V rest = (x - power * V(kShortLn2)) - power * V(kLn2 - kShortLn2);
#endif
    const V scale = at::vec::cast<float>(at::vec::cast<int32_t>(rounded) << at::vec::Vectorized<int32_t>(23));
    const V near_one = polynomial(rest, {0.00836321335f, 0.0418756827f, 0.166665767f, 0.499993719f, 1, 1});
    return near_one * scale;
  }

  static C10_ALWAYS_INLINE V exp_of_minus(V x) {
    constexpr float kLastNormal = 87;
    return select(x > V(kLastNormal), V(0), exp_of_moderate(x.neg()));
  }

  static C10_ALWAYS_INLINE V log1p_of_fraction(V x) {
    return x * polynomial(x, {0.00512610212f, -0.0290740646f, 0.0775160866f, -0.136022476f, 0.190768807f, -0.24835399f,
                              0.333181217f, -0.49999445f, 0.999999966f});
  }
};

}  // namespace mylib
