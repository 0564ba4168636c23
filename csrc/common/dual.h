// Numbers that carry a derivative, so that a formula (common/numeric.h) is also its own gradient.
//
// At a kink the slope is the one that torch's autograd gives the operator's definition.
#pragma once

#include "common/numeric.h"

namespace mylib {

// One slope, not one for each variable: that fits the registers, and compiles in a fraction of the time.
template <typename V>
struct Dual {
  V value, slope;

  Dual() = default;
  MYLIB_HOST_DEVICE Dual(V value, V slope) : value(value), slope(slope) {}
  MYLIB_HOST_DEVICE explicit Dual(double constant) : value(constant), slope(0) {}

  MYLIB_HOST_DEVICE Dual operator+(const Dual& b) const { return {value + b.value, slope + b.slope}; }
  MYLIB_HOST_DEVICE Dual operator-(const Dual& b) const { return {value - b.value, slope - b.slope}; }
  MYLIB_HOST_DEVICE Dual operator*(const Dual& b) const { return {value * b.value, slope * b.value + value * b.slope}; }
  MYLIB_HOST_DEVICE Dual operator/(const Dual& b) const {
    const V quotient = value / b.value;
    return {quotient, (slope - quotient * b.slope) / b.value};
  }

  MYLIB_HOST_DEVICE auto operator<(const Dual& b) const { return value < b.value; }
  MYLIB_HOST_DEVICE auto operator>(const Dual& b) const { return value > b.value; }
  MYLIB_HOST_DEVICE auto operator==(const Dual& b) const { return value == b.value; }
};

template <typename V>
struct Math<Dual<V>> {
  using D = Dual<V>;

  template <typename Condition>
  static MYLIB_HOST_DEVICE D select(Condition condition, const D& yes, const D& no) {
    return {Math<V>::select(condition, yes.value, no.value), Math<V>::select(condition, yes.slope, no.slope)};
  }

  static MYLIB_HOST_DEVICE D lesser(const D& a, const D& b) { return either(b < a, b, a); }
  static MYLIB_HOST_DEVICE D greater(const D& a, const D& b) { return either(a < b, b, a); }
  static MYLIB_HOST_DEVICE D abs(const D& x) { return select(x.value < V(0), D(0) - x, x); }
  static MYLIB_HOST_DEVICE D floor(const D& x) { return {floor_of(x.value), V(0)}; }
  static MYLIB_HOST_DEVICE D sin(const D& x) { return {sin_of(x.value), x.slope * cos_of(x.value)}; }
  static MYLIB_HOST_DEVICE D cos(const D& x) { return {cos_of(x.value), V(0) - x.slope * sin_of(x.value)}; }
  static MYLIB_HOST_DEVICE D atan(const D& x) { return {atan_of(x.value), x.slope / (V(1) + x.value * x.value)}; }

  // The slope at 0 is 0.
  static MYLIB_HOST_DEVICE D sqrt(const D& x) {
    const V root = sqrt_of(x.value);
    return {root, ratio(x.slope, root + root)};
  }

  static MYLIB_HOST_DEVICE D expm1(const D& x) {
    const V result = expm1_of(x.value);
    return {result, x.slope * (result + V(1))};
  }

 private:
  // A tie shares the slope evenly.
  template <typename Condition>
  static MYLIB_HOST_DEVICE D either(Condition condition, const D& yes, const D& no) {
    const D chosen = select(condition, yes, no);
    return {chosen.value, Math<V>::select(yes == no, (yes.slope + no.slope) * V(0.5), chosen.slope)};
  }
};

template <typename V>
MYLIB_HOST_DEVICE Dual<V> constant_of(Dual<V> x) {
  return {x.value, V(0)};
}

// The slope at 0 is 0.
template <typename V>
MYLIB_HOST_DEVICE Dual<V> at_least_zero(Dual<V> x) {
  return {at_least_zero(x.value), select(x.value > V(0), x.slope, V(0))};
}

// The slope is whole at 0 and at 1: `value` is clamped, and has already halved it there.
template <typename V>
MYLIB_HOST_DEVICE Dual<V> fraction_between(Dual<V> value, Dual<V> from, Dual<V> to, double if_equal) {
  using D = Dual<V>;
  const D fraction = select(to == from, D(if_equal), (value - from) / (to - from));
  return select(fraction < D(0), D(0), select(fraction > D(1), D(1), fraction));
}

}  // namespace mylib
