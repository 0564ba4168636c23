// The numbers that linear_assignment adds costs in: double or, for a problem with an extreme cost, GuardedSum.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/host_device.h"

namespace mylib {

// False for NaN, for an infinity, and for a cost so large that a sum of many could overflow a double.
template <typename Cost>
MYLIB_HOST_DEVICE bool is_ordinary_cost(Cost cost) {
  return std::abs(cost) <= static_cast<Cost>(sizeof(Cost) == sizeof(float) ? 0x1.fffffep127 : 1e280);
}

// Counts the costs that are not finite apart from the total of the others, and is ordered by that count first. A large
// number in their place would round the other costs away.
struct GuardedSum {
  double forbidden, total;

  MYLIB_HOST_DEVICE GuardedSum operator+(GuardedSum b) const { return {forbidden + b.forbidden, total + b.total}; }
  MYLIB_HOST_DEVICE GuardedSum operator-(GuardedSum b) const { return {forbidden - b.forbidden, total - b.total}; }
  MYLIB_HOST_DEVICE bool operator==(GuardedSum b) const { return forbidden == b.forbidden && total == b.total; }
  MYLIB_HOST_DEVICE bool operator<(GuardedSum b) const {
    return forbidden < b.forbidden || (forbidden == b.forbidden && total < b.total);
  }
};

template <typename Sum>
MYLIB_HOST_DEVICE Sum sum_of_cost(double cost) {
  if constexpr (std::is_same_v<Sum, GuardedSum>) {
    // Scaling by a power of two is exact, and leaves room to add the largest doubles.
    return cost - cost == 0 ? GuardedSum{0, cost * 0x1p-32} : GuardedSum{1, 0};
  } else {
    return cost;
  }
}

// More than any sum of costs.
template <typename Sum>
MYLIB_HOST_DEVICE Sum unreachable_sum() {
  if constexpr (std::is_same_v<Sum, GuardedSum>) {
    return {INFINITY, 0};
  } else {
    return INFINITY;
  }
}

}  // namespace mylib
