// Loads that stay in flight. A kernel first issues several of them into Stored values, and only then widens and uses
// them, so that it waits for memory once for them all.
#pragma once

#include <cstring>

#include "cuda/base/numeric.cuh"

namespace mylib::cuda {

// N adjacent elements as they lie in memory. They are held as plain words, because nvcc may split the copy of a struct
// of 16-bit floats into several accesses. Addresses must be aligned for a Pack<T, N>.
template <typename T, int N>
struct Stored {
  static constexpr int kBytes = sizeof(T) * N;
  using Bits = BitsOf<kBytes>;
  static_assert(sizeof(Bits) == kBytes);

  Bits bits;

  // Both give zeros, and touch no memory, unless the elements are `wanted`.
  __device__ static Stored at(const T* source, bool wanted = true) {
    Stored stored{};
    if (wanted) stored.bits = *reinterpret_cast<const Bits*>(source);
    return stored;
  }

  // For memory that the kernel never writes. The compiler may then move the load ahead of stores.
  __device__ static Stored read_only(const T* source, bool wanted = true) {
    Stored stored{};
    if (wanted) stored.bits = __ldg(reinterpret_cast<const Bits*>(source));
    return stored;
  }

  __device__ Pack<T, N> unpacked() const {
    Pack<T, N> values;
    if constexpr (sizeof(T) >= 4) {
      memcpy(&values, &bits, kBytes);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto part = static_cast<BitsOf<sizeof(T)>>(word_of(i) >> (i * sizeof(T) % 4 * 8));
        memcpy(static_cast<void*>(&values[i]), &part, sizeof(T));
      }
    }
    return values;
  }

  __device__ Pack<Acc<T>, N> widened() const {
    [[maybe_unused]] const Pack<T, N> values = unpacked();
    Pack<Acc<T>, N> wide;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        wide[i] = __uint_as_float(i % 2 ? word_of(i) & 0xffff0000 : word_of(i) << 16);
      } else {
        wide[i] = widen(values[i]);
      }
    }
    return wide;
  }

 private:
  // The four bytes that hold an element.
  __device__ unsigned word_of(int element) const {
    [[maybe_unused]] const int word = element * sizeof(T) / 4;
    if constexpr (kBytes == 16) {
      return word == 0 ? bits.x : word == 1 ? bits.y : word == 2 ? bits.z : bits.w;
    } else if constexpr (kBytes == 8) {
      return word == 0 ? bits.x : bits.y;
    } else {
      return bits;
    }
  }
};

// For the launch bounds of a kernel whose loads in flight barely leave room for three blocks of 256 threads on a
// multiprocessor. In float64, and from sm_100 on, three would spill registers.
template <typename T>
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int kTightBlocks = 2;
#else
constexpr int kTightBlocks = sizeof(T) == 8 ? 2 : 3;
#endif

template <typename T>
__device__ T* plus_bytes(T* pointer, int64_t bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<std::conditional_t<std::is_const_v<T>, const char, char>*>(pointer) +
                              bytes);
}

template <typename A, int N>
__device__ void add_scaled(Pack<A, N>& sums, A factor, const Pack<A, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = fma(factor, values[i], sums[i]);
}

template <typename A, int N>
__device__ void add_products(Pack<A, N>& sums, const Pack<A, N>& factors, const Pack<A, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = fma(factors[i], values[i], sums[i]);
}

template <typename A, int N>
__device__ void add_dot(A& sum, const Pack<A, N>& factors, const Pack<A, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fma(factors[i], values[i], sum);
}

}  // namespace mylib::cuda
