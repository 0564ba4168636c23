#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>

namespace mylib::cpu {

// Asks the cache for `count` elements that start `ahead` elements after `here`. They may lie past the tensor's end:
// a prefetch never faults.
template <typename T>
C10_ALWAYS_INLINE void prefetch([[maybe_unused]] const T* here, [[maybe_unused]] int64_t ahead,
                                [[maybe_unused]] int64_t count) {
#if defined(__GNUC__)
  const uintptr_t start = reinterpret_cast<uintptr_t>(here) + ahead * sizeof(T);
  for (uintptr_t byte = 0; byte < count * sizeof(T); byte += 64)
    __builtin_prefetch(reinterpret_cast<void*>(start + byte));
  asm volatile("");  // or GCC finds that a caller which only prefetches has no effect, and drops it
#endif
}

}  // namespace mylib::cpu
