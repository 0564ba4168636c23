#pragma once

#include "common/logistic.h"

namespace mylib {

// The binary cross-entropy of a logit. A huge or infinite one gives the limit.
template <typename V>
MYLIB_HOST_DEVICE V logit_entropy(V logit, V target) {
  const V margin = abs_of(logit), wrong = select(logit < V(0), target, V(1) - target);
  const V softplus = Logistic<V>::log1p_of_fraction(Logistic<V>::exp_of_minus(margin));
  return softplus + select(wrong == V(0), V(0), margin * wrong);
}

template <typename V>
MYLIB_HOST_DEVICE V logit_entropy_slope(V logit, V target) {
  const V odds = Logistic<V>::exp_of_minus(abs_of(logit)), unlikely = odds / (V(1) + odds);
  return select(logit < V(0), unlikely - target, (V(1) - target) - unlikely);
}

}  // namespace mylib
