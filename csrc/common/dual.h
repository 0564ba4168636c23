// Numbers that carry their derivatives, so that a formula (common/numeric.h) is also its own gradient.
//
// At a kink the slope is the one that torch's autograd gives the operator's definition.
#pragma once

#include "common/numeric.h"

namespace mylib {

// A value of type V, and its slopes along N variables.
template <typename V, int N>
struct Dual {
  V value, slopes[N];

  Dual() = default;
  MYLIB_HOST_DEVICE explicit Dual(double constant) : Dual(of(V(constant), [](int) { return V(0); })) {}

  template <typename Slope>
  static MYLIB_HOST_DEVICE Dual of(V value, Slope slope) {
    Dual result;
    result.value = value;
    for (int i = 0; i < N; ++i) result.slopes[i] = slope(i);
    return result;
  }

  // The chain rule, for a function of this number that has the given value and derivative.
  MYLIB_HOST_DEVICE Dual mapped(V result, V derivative) const {
    return of(result, [&](int i) { return slopes[i] * derivative; });
  }

  MYLIB_HOST_DEVICE Dual operator+(const Dual& b) const {
    return of(value + b.value, [&](int i) { return slopes[i] + b.slopes[i]; });
  }
  MYLIB_HOST_DEVICE Dual operator-(const Dual& b) const {
    return of(value - b.value, [&](int i) { return slopes[i] - b.slopes[i]; });
  }
  MYLIB_HOST_DEVICE Dual operator*(const Dual& b) const {
    return of(value * b.value, [&](int i) { return slopes[i] * b.value + value * b.slopes[i]; });
  }
  MYLIB_HOST_DEVICE Dual operator/(const Dual& b) const {
    const V quotient = value / b.value, inverse = V(1) / b.value;
    return of(quotient, [&](int i) { return (slopes[i] - quotient * b.slopes[i]) * inverse; });
  }

  MYLIB_HOST_DEVICE auto operator<(const Dual& b) const { return value < b.value; }
  MYLIB_HOST_DEVICE auto operator>(const Dual& b) const { return value > b.value; }
  MYLIB_HOST_DEVICE auto operator==(const Dual& b) const { return value == b.value; }
};

template <typename V, int N>
struct Math<Dual<V, N>> {
  using D = Dual<V, N>;

  template <typename Condition>
  static MYLIB_HOST_DEVICE D select(Condition condition, const D& yes, const D& no) {
    return D::of(Math<V>::select(condition, yes.value, no.value),
                 [&](int i) { return Math<V>::select(condition, yes.slopes[i], no.slopes[i]); });
  }

  static MYLIB_HOST_DEVICE D lesser(const D& a, const D& b) { return either(b < a, b, a); }
  static MYLIB_HOST_DEVICE D greater(const D& a, const D& b) { return either(a < b, b, a); }
  static MYLIB_HOST_DEVICE D abs(const D& x) { return select(x.value < V(0), D(0) - x, x); }
  static MYLIB_HOST_DEVICE D floor(const D& x) { return x.mapped(floor_of(x.value), V(0)); }
  static MYLIB_HOST_DEVICE D sin(const D& x) { return x.mapped(sin_of(x.value), cos_of(x.value)); }
  static MYLIB_HOST_DEVICE D cos(const D& x) { return x.mapped(cos_of(x.value), V(0) - sin_of(x.value)); }
  static MYLIB_HOST_DEVICE D atan(const D& x) { return x.mapped(atan_of(x.value), V(1) / (V(1) + x.value * x.value)); }

  // The slope at 0 is 0.
  static MYLIB_HOST_DEVICE D sqrt(const D& x) {
    const V root = sqrt_of(x.value);
    return x.mapped(root, ratio(V(0.5), root));
  }

  static MYLIB_HOST_DEVICE D expm1(const D& x) {
    const V result = expm1_of(x.value);
    return x.mapped(result, result + V(1));
  }

 private:
  // A tie shares the slope evenly.
  template <typename Condition>
  static MYLIB_HOST_DEVICE D either(Condition condition, const D& yes, const D& no) {
    const D chosen = select(condition, yes, no);
    return D::of(chosen.value, [&](int i) {
      return Math<V>::select(yes == no, (yes.slopes[i] + no.slopes[i]) * V(0.5), chosen.slopes[i]);
    });
  }
};

template <typename V, int N>
MYLIB_HOST_DEVICE Dual<V, N> constant_of(Dual<V, N> x) {
  return Dual<V, N>::of(x.value, [](int) { return V(0); });
}

// The slope at 0 is 0.
template <typename V, int N>
MYLIB_HOST_DEVICE Dual<V, N> at_least_zero(Dual<V, N> x) {
  return Dual<V, N>::of(at_least_zero(x.value), [&](int i) { return select(x.value > V(0), x.slopes[i], V(0)); });
}

// The slope is whole at 0 and at 1: `value` is clamped, and has already halved it there.
template <typename V, int N>
MYLIB_HOST_DEVICE Dual<V, N> fraction_between(Dual<V, N> value, Dual<V, N> from, Dual<V, N> to, double if_equal) {
  using D = Dual<V, N>;
  const D fraction = select(to == from, D(if_equal), (value - from) / (to - from));
  return select(fraction < D(0), D(0), select(fraction > D(1), D(1), fraction));
}

}  // namespace mylib
