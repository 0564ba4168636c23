// One way to write arithmetic for scalars, for vectors and for CUDA.
//
// A formula is a template on its number type V. It uses + - * /, comparisons joined by & and |, constants written as
// V(1), and the functions below in place of branches. V may be float or double, or any type that specialises `Math`:
// cpu/base/simd/vec.h does so for vectors, and common/dual.h for numbers that carry their derivatives.
#pragma once

#include <cmath>

#include "common/host_device.h"

namespace mylib {

template <typename V>
struct Math {
  static MYLIB_HOST_DEVICE V select(bool condition, V yes, V no) { return condition ? yes : no; }
  static MYLIB_HOST_DEVICE bool in_every_lane(bool condition) { return condition; }
  static MYLIB_HOST_DEVICE V lesser(V a, V b) { return b < a ? b : a; }
  static MYLIB_HOST_DEVICE V greater(V a, V b) { return a < b ? b : a; }
  static MYLIB_HOST_DEVICE V abs(V x) { return std::abs(x); }
  static MYLIB_HOST_DEVICE V floor(V x) { return std::floor(x); }
  static MYLIB_HOST_DEVICE V sqrt(V x) { return std::sqrt(x); }
  static MYLIB_HOST_DEVICE V exp(V x) { return std::exp(x); }
  static MYLIB_HOST_DEVICE V expm1(V x) { return std::expm1(x); }
  static MYLIB_HOST_DEVICE V log(V x) { return std::log(x); }
  static MYLIB_HOST_DEVICE V log1p(V x) { return std::log1p(x); }
  static MYLIB_HOST_DEVICE V atan(V x) { return std::atan(x); }
  static MYLIB_HOST_DEVICE V sin(V x) { return std::sin(x); }
  static MYLIB_HOST_DEVICE V cos(V x) { return std::cos(x); }
  static MYLIB_HOST_DEVICE V pow(V x, V exponent) { return std::pow(x, exponent); }
};

// Both values are computed, so neither may trap; the one that is not chosen may be NaN.
template <typename Condition, typename V>
MYLIB_HOST_DEVICE V select(Condition condition, V yes, V no) {
  return Math<V>::select(condition, yes, no);
}

// For skipping work. Both ways must give the same bits, or a result would depend on its neighbours in a vector.
template <typename Condition>
MYLIB_HOST_DEVICE bool in_every_lane([[maybe_unused]] Condition condition) {
#if defined(__CUDA_ARCH__)
  return false;  // A warp would usually run both ways, and the branch costs registers.
#else
  return Math<Condition>::in_every_lane(condition);
#endif
}

// These two give `a` if either is NaN.
template <typename V>
MYLIB_HOST_DEVICE V lesser(V a, V b) {
  return Math<V>::lesser(a, b);
}

template <typename V>
MYLIB_HOST_DEVICE V greater(V a, V b) {
  return Math<V>::greater(a, b);
}

#define MYLIB_UNARY_MATH(name)         \
  template <typename V>                \
  MYLIB_HOST_DEVICE V name##_of(V x) { \
    return Math<V>::name(x);           \
  }

MYLIB_UNARY_MATH(abs)
MYLIB_UNARY_MATH(floor)
MYLIB_UNARY_MATH(sqrt)
MYLIB_UNARY_MATH(exp)
MYLIB_UNARY_MATH(expm1)
MYLIB_UNARY_MATH(log)
MYLIB_UNARY_MATH(log1p)
MYLIB_UNARY_MATH(atan)
MYLIB_UNARY_MATH(sin)
MYLIB_UNARY_MATH(cos)

#undef MYLIB_UNARY_MATH

template <typename V>
MYLIB_HOST_DEVICE V pow_of(V x, V exponent) {
  return Math<V>::pow(x, exponent);
}

// 0 where the divisor is, in place of an infinity or NaN.
template <typename V>
MYLIB_HOST_DEVICE V ratio(V dividend, V divisor) {
  return select(divisor == V(0), V(0), dividend / divisor);
}

// The next three differ from their plain forms only in their derivatives: see common/dual.h.

template <typename V>
MYLIB_HOST_DEVICE V constant_of(V x) {
  return x;
}

template <typename V>
MYLIB_HOST_DEVICE V at_least_zero(V x) {
  return greater(x, V(0));
}

// How far `value` lies from `from` to `to`, from 0 to 1. Where they are equal, any fraction will do.
template <typename V>
MYLIB_HOST_DEVICE V fraction_between(V value, V from, V to, double /*if_equal*/) {
  return lesser(V(1), greater(V(0), (value - from) / (to - from)));
}

}  // namespace mylib
