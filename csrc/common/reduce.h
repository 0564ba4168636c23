// The order of values and the walk over axes that reduce_min and reduce_max share on every device.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/host_device.h"

namespace mylib {

// Maps the bits of a value one to one to a signed key of the same width, so that the wanted extreme has the largest
// key and NaNs of either sign rank above all numbers. One integer kernel for each width thus serves every dtype and
// both directions, and its result does not depend on the order in which it meets the values.
template <typename Key>
struct Ranking {
  using Unsigned = std::make_unsigned_t<Key>;
  static constexpr Key kHighest = static_cast<Key>(static_cast<Unsigned>(~Unsigned{0}) >> 1);
  static constexpr Key kLowest = -kHighest - 1;

  Key magnitude;  // a float's bits without the sign, which count backwards in a negative one; 0 for integers
  Key flip;       // reverses the order for a minimum, and moves unsigned integers into the signed range
  Key nan_count;  // the NaNs of one sign; subtracting it wraps those at the bottom round to the top

  MYLIB_HOST_DEVICE Key key(Key bits) const {
    return static_cast<Key>(static_cast<Unsigned>(unfold(bits) ^ flip) - static_cast<Unsigned>(nan_count));
  }

  MYLIB_HOST_DEVICE Key bits(Key key) const {
    return unfold(static_cast<Key>(static_cast<Unsigned>(key) + static_cast<Unsigned>(nan_count)) ^ flip);
  }

  MYLIB_HOST_DEVICE Key first_nan() const { return kHighest - 2 * nan_count + 1; }

  // The lowest key that ties with a floating result: all NaNs tie, and so do the two zeros.
  MYLIB_HOST_DEVICE Key cutoff(Key result_bits) const {
    const Key result = key(result_bits);
    return result >= first_nan() ? first_nan() : static_cast<Key>(result - (result == static_cast<Key>(-nan_count)));
  }

 private:
  MYLIB_HOST_DEVICE Key unfold(Key bits) const { return bits ^ ((bits >> (8 * sizeof(Key) - 1)) & magnitude); }
};

// Offsets, or strides, in the tensors of a reduction. Those of the gradients are 0 in the forward.
struct ReduceOffsets {
  int64_t input = 0, result = 0, grad = 0, grad_input = 0;

  MYLIB_HOST_DEVICE ReduceOffsets operator+(const ReduceOffsets& other) const {
    return {input + other.input, result + other.result, grad + other.grad, grad_input + other.grad_input};
  }
  MYLIB_HOST_DEVICE ReduceOffsets operator*(int64_t steps) const {
    return {input * steps, result * steps, grad * steps, grad_input * steps};
  }
};

struct ReduceAxis {
  int64_t size = 1;
  ReduceOffsets stride;
};

// Where position `index` of `count` axes lies. The first axis moves fastest.
MYLIB_HOST_DEVICE ReduceOffsets locate(const ReduceAxis* axes, int count, int64_t index) {
  ReduceOffsets offsets;
  for (int axis = 0; axis + 1 < count; ++axis) {
    const int64_t outer = index / axes[axis].size;
    offsets = offsets + axes[axis].stride * (index - outer * axes[axis].size);
    index = outer;
  }
  return count > 0 ? offsets + axes[count - 1].stride * index : offsets;
}

}  // namespace mylib
