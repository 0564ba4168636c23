// common/logistic.h for vectors of floats, to about two units in the last place. The coefficients interpolate at
// Chebyshev points.
#pragma once

#include "common/logistic.h"
#include "cpu/base/simd/vec.h"

namespace mylib {

template <>
struct Logistic<at::vec::Vectorized<float>> {
  using V = at::vec::Vectorized<float>;

  static C10_ALWAYS_INLINE V exp_of_minus(V x) {
    constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
    constexpr float kLastNormal = 87;
    // Adding this rounds to an integer, and leaves it in the low bits with an exponent's bias.
    constexpr float kRounder = 12582912 + 127;
    const V rounded = fmadd(x, V(-kLog2E), V(kRounder)), power = rounded - V(kRounder);
    const V rest = fmadd(power, V(-kLn2Low), at::vec::fmsub(power, V(-kLn2High), x));
    const V scale = at::vec::cast<float>(at::vec::cast<int32_t>(rounded) << at::vec::Vectorized<int32_t>(23));
    const V near_one = polynomial(rest, {0.00139337089f, 0.00836915504f, 0.0416664642f, 0.166665052f, 0.5f, 1, 1});
    return select(x > V(kLastNormal), V(0), near_one * scale);
  }

  static C10_ALWAYS_INLINE V log1p_of_fraction(V x) {
    return x * polynomial(x, {0.00512610212f, -0.0290740646f, 0.0775160866f, -0.136022476f, 0.190768807f, -0.24835399f,
                              0.333181217f, -0.49999445f, 0.999999966f});
  }

 private:
  // The highest power comes first. Even and odd powers are summed apart, which halves the chain of dependent steps.
  template <int N>
  static C10_ALWAYS_INLINE V polynomial(V x, const float (&coefficients)[N]) {
    static_assert(N % 2 == 1);
    const V square = x * x;
    V even(coefficients[0]), odd(coefficients[1]);
    for (int i = 2; i < N; i += 2) even = fmadd(even, square, V(coefficients[i]));
    for (int i = 3; i < N; i += 2) odd = fmadd(odd, square, V(coefficients[i]));
    return fmadd(odd, x, even);
  }
};

}  // namespace mylib
