#pragma once

#include "common/numeric.h"

namespace mylib {

// The two functions that a sigmoid and its cross-entropy are made of. Their narrow domains let
// cpu/base/simd/logistic.h replace them with short polynomials.
template <typename V>
struct Logistic {
  // `x` is not negative.
  static MYLIB_HOST_DEVICE V exp_of_minus(V x) { return exp_of(V(0) - x); }
  // `x` is from 0 to 1.
  static MYLIB_HOST_DEVICE V log1p_of_fraction(V x) { return log1p_of(x); }
};

}  // namespace mylib
