// Element types on the device: choosing one, loading it wide, and summing in float32 or better.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "cuda/base/types.h"

namespace mylib::cuda {

using Half = __half;
using BFloat16 = __nv_bfloat16;

// The type that T is computed in: float for the 16-bit floats, otherwise T itself.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>, float, T>;

// Calls function(T{}) with the element type of `dtype`.
template <typename Function>
void dispatch_floating(Dtype dtype, Function&& function) {
  switch (dtype) {
    case Dtype::Float64:
      return function(double{});
    case Dtype::Float32:
      return function(float{});
    case Dtype::Float16:
      return function(Half{});
    case Dtype::BFloat16:
      return function(BFloat16{});
    default:
      throw std::invalid_argument("mylib: this CUDA kernel expected a floating-point tensor");
  }
}

template <typename T>
__device__ Acc<T> widen(T value) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

template <typename T>
__device__ T narrow(Acc<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return __float2half(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return __float2bfloat16(value);
  } else {
    return value;
  }
}

// N adjacent elements that move in one instruction, if they span at most 16 bytes.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// The elements in the widest load.
template <typename T>
constexpr int kWidestPack = 16 / sizeof(T);

// The launcher must have checked, with is_aligned() and the strides, that `source` is aligned for a Pack<T, N>.
template <int N, typename T>
__device__ Pack<Acc<T>, N> load_pack(const T* source) {
  const Pack<T, N> stored = *reinterpret_cast<const Pack<T, N>*>(source);
  Pack<Acc<T>, N> wide;
#pragma unroll
  for (int i = 0; i < N; ++i) wide[i] = widen(stored[i]);
  return wide;
}

// The unsigned type that moves so many bytes in one instruction.
template <int kBytes>
using BitsOf = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<
        kBytes == 8, uint2,
        std::conditional_t<kBytes == 4, unsigned, std::conditional_t<kBytes == 2, unsigned short, unsigned char>>>>;

// `target` is in global memory. An assignment would do, but nvcc often splits that into a store for each element.
template <typename T, int N>
__device__ void store_whole(T* target, const Pack<T, N>& values) {
  using Bits = BitsOf<alignof(Pack<T, N>)>;
  Bits parts[sizeof values / sizeof(Bits)];
  memcpy(parts, &values, sizeof values);
#pragma unroll
  for (unsigned i = 0; i < sizeof values / sizeof(Bits); ++i) __stwb(reinterpret_cast<Bits*>(target) + i, parts[i]);
}

template <int N, typename T>
__device__ void store_pack(T* target, const Pack<Acc<T>, N>& wide) {
  Pack<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; ++i) stored[i] = narrow<T>(wide[i]);
  store_whole(target, stored);
}

// Atomic sums go to float32 or float64 buffers only: rounding each step to 16 bits would lose small terms.
template <typename T>
__device__ void atomic_add(T* target, T value) {
  static_assert(std::is_floating_point_v<T>);
  atomicAdd(target, value);
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
#define MYLIB_VECTOR_ATOMICS true
#elif !defined(MYLIB_VECTOR_ATOMICS)
#define MYLIB_VECTOR_ATOMICS false
#endif

// Whether one instruction adds a pack. If not, give adjacent lanes adjacent elements instead of packs: atomics cost by
// the 32-byte sectors that each instruction touches.
template <typename T, int N>
__device__ bool adds_at_once() {
  return N == 1 || (std::is_same_v<T, float> && N % 4 == 0 && MYLIB_VECTOR_ATOMICS);
}

// `target` is in global memory and aligned for the pack.
template <typename T, int N>
__device__ void atomic_add(T* target, const Pack<T, N>& values) {
  auto& sums = *reinterpret_cast<Pack<T, N>*>(target);
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  if constexpr (std::is_same_v<T, float> && N % 4 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      atomicAdd(reinterpret_cast<float4*>(&sums[i]),
                make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]));
    }
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < N; ++i) atomic_add(&sums[i], values[i]);
  }
}

}  // namespace mylib::cuda
