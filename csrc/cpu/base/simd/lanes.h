// The number type that a formula (common/numeric.h) runs on: a vector where the CPU has them, and otherwise a scalar.
#pragma once

#include "cpu/base/simd/vec.h"

// Inlines a whole formula into its loop.
#define MYLIB_FLATTEN __attribute__((flatten))

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// On x86-64 the baseline emulates vectors, and their comparisons cost more than scalar code does.
#if defined(__x86_64__) && defined(CPU_CAPABILITY_DEFAULT)
template <typename T>
using Lanes = T;
#else
template <typename T>
using Lanes = Vec<T>;
#endif

template <typename T>
constexpr int64_t kLaneCount = sizeof(Lanes<T>) / sizeof(T);

template <typename T>
C10_ALWAYS_INLINE Lanes<T> load_lanes(const T* source) {
  if constexpr (kLaneCount<T> == 1) {
    return *source;
  } else {
    return Lanes<T>::loadu(source);
  }
}

template <typename T>
C10_ALWAYS_INLINE void store_lanes(T* target, const Lanes<T>& values) {
  if constexpr (kLaneCount<T> == 1) {
    *target = values;
  } else {
    values.store(target);
  }
}

// The partial vectors stay out of line: unrolled at every use, they are most of the time that compiling takes.
template <typename T>
C10_NOINLINE void gather_some(const T* source, int64_t stride, int64_t count, T* values) {
  for (int64_t i = 0; i < kLaneCount<T>; ++i) values[i] = source[lesser(i, count - 1) * stride];
}

template <typename T>
C10_NOINLINE void scatter_some(T* target, int64_t stride, int64_t count, const T* values) {
  for (int64_t i = 0; i < lesser(count, kLaneCount<T>); ++i) target[i * stride] = values[i];
}

// Values that are `stride` apart. Lanes from `count` on repeat the last one, so that they compute nothing slow.
template <typename T>
C10_ALWAYS_INLINE Lanes<T> gather_lanes(const T* source, int64_t stride, int64_t count) {
  T values[kLaneCount<T>];
  if (count < kLaneCount<T>) {
    gather_some(source, stride, count, values);
    return load_lanes(values);
  }
  T whole[kLaneCount<T>];  // its address stays here, so the compiler builds it in registers
  for (int64_t i = 0; i < kLaneCount<T>; ++i) whole[i] = source[i * stride];
  return load_lanes(whole);
}

// Stores the first `count` lanes, at most all of them.
template <typename T>
C10_ALWAYS_INLINE void scatter_lanes(T* target, int64_t stride, int64_t count, const Lanes<T>& lanes) {
  if (stride == 1 && count >= kLaneCount<T>) return store_lanes(target, lanes);
  T values[kLaneCount<T>];
  store_lanes(values, lanes);
  scatter_some(target, stride, count, values);
}

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
