// The part of CUDA's language and runtime that mylib's kernels use, in plain C++.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <tuple>
#include <type_traits>

#include "../machine.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __shared__ thread_local
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define DEFINE_VECTORS(name, T)                       \
  struct alignas(2 * sizeof(T)) name##2 {             \
    T x, y;                                           \
  };                                                  \
  struct alignas(16) name##4 {                        \
    T x, y, z, w;                                     \
  };                                                  \
  inline name##2 make_##name##2(T x, T y) {           \
    return {x, y};                                    \
  }                                                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { \
    return {x, y, z, w};                              \
  }
DEFINE_VECTORS(float, float)
DEFINE_VECTORS(double, double)
DEFINE_VECTORS(int, int)
DEFINE_VECTORS(uint, unsigned)
#undef DEFINE_VECTORS

// Launches

using cudaStream_t = struct CUstream_st*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline cudaError_t cudaGetLastError() {
  return cudaSuccess;
}
inline const char* cudaGetErrorString(cudaError_t error) {
  return error;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((std::is_trivially_copyable_v<Parameters> && ...), "a kernel's arguments are copied as bytes");
  struct Closure {
    void (*kernel)(Parameters...);
    std::tuple<Parameters...> parameters;
  };
  const Closure closure{kernel, std::tuple<Parameters...>(arguments...)};
  const auto run_thread = [](const void* erased) {
    const auto* closure = static_cast<const Closure*>(erased);
    std::apply(closure->kernel, closure->parameters);
  };
  return emulator::run(
      {config->gridDim, config->blockDim, config->dynamicSmemBytes, run_thread, &closure, sizeof closure});
}

// Numbers

namespace emulator {

template <typename To, typename From>
To bits_as(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

}  // namespace emulator

inline int __float_as_int(float x) {
  return emulator::bits_as<int>(x);
}
inline unsigned __float_as_uint(float x) {
  return emulator::bits_as<unsigned>(x);
}
inline float __int_as_float(int x) {
  return emulator::bits_as<float>(x);
}
inline float __uint_as_float(unsigned x) {
  return emulator::bits_as<float>(x);
}
inline long long __double_as_longlong(double x) {
  return emulator::bits_as<long long>(x);
}
inline double __longlong_as_double(long long x) {
  return emulator::bits_as<double>(x);
}
inline int __popc(unsigned x) {
  return __builtin_popcount(x);
}
inline int __popcll(unsigned long long x) {
  return __builtin_popcountll(x);
}
inline int __ffs(int x) {
  return __builtin_ffs(x);
}
inline int __ffsll(long long x) {
  return __builtin_ffsll(x);
}
inline int __clz(int x) {
  return x ? __builtin_clz(x) : 32;
}
inline int __clzll(long long x) {
  return x ? __builtin_clzll(x) : 64;
}
inline unsigned __umulhi(unsigned a, unsigned b) {
  return uint64_t{a} * b >> 32;
}

// As on a GPU, these drop a NaN.
template <typename T>
T min(T a, T b) {
  return b < a || a != a ? b : a;
}
template <typename T>
T max(T a, T b) {
  return b > a || a != a ? b : a;
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}

template <typename T>
void __stwb(T* address, T value) {
  *address = value;
}

// Barriers, votes and shuffles

inline void __threadfence() {}
inline void __syncthreads(int line = __builtin_LINE()) {
  emulator::meet_block(false, line);
}
inline int __syncthreads_count(int predicate, int line = __builtin_LINE()) {
  return emulator::meet_block(predicate, line);
}
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return emulator::meet_block(predicate, line) > 0;
}
inline int __syncthreads_and(int predicate, int line = __builtin_LINE()) {
  return emulator::meet_block(!predicate, line) == 0;
}
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::meet_warp(mask, 0, line);
}

__attribute__((no_sanitize_thread)) inline unsigned __ballot_sync(unsigned mask, int predicate,
                                                                  int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::meet_warp(mask, predicate != 0, line);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned{votes[lane] == 1} << lane;
  return ballot;
}

inline int __any_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  return __ballot_sync(mask, predicate, line) != 0;
}
inline int __all_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  return __ballot_sync(mask, !predicate, line) == 0;
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, int line = __builtin_LINE()) {
  static_assert(std::is_arithmetic_v<T>);
  const uint64_t* values = emulator::meet_warp(mask, emulator::bits_as<uint64_t>(value), line);
  return emulator::bits_as<T>(values[(emulator::lane() & -width) + (source & (width - 1))]);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance, int width = 32, int line = __builtin_LINE()) {
  const int lane = emulator::lane(), source = lane ^ distance;
  return __shfl_sync(mask, value, source / width > lane / width ? lane : source, 32, line);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32, int line = __builtin_LINE()) {
  const int place = emulator::lane() % width;
  return __shfl_sync(mask, value, place >= distance ? place - distance : place, width, line);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32, int line = __builtin_LINE()) {
  const int place = emulator::lane() % width;
  return __shfl_sync(mask, value, place + distance < width ? place + distance : place, width, line);
}

// Atomics

#define MYLIB_VECTOR_ATOMICS emulator::has_vector_atomics()

namespace emulator {

template <typename T, typename Update>
T atomically(T* address, Update update) {
  check_store(address, sizeof(T));
  // Not instrumented, so that no other thread runs between the load and the store.
  return [&]() __attribute__((no_sanitize_thread, noinline)) {
    const T old = *address;
    *address = update(old);
    return old;
  }();
}

}  // namespace emulator

#define DEFINE_ATOMIC(name, result)                                                                        \
  template <typename T>                                                                                    \
  T name(T* address, std::common_type_t<T> value) {                                                        \
    return emulator::atomically(                                                                           \
        address, [=]([[maybe_unused]] T old) __attribute__((no_sanitize_thread)) -> T { return result; }); \
  }
DEFINE_ATOMIC(atomicAdd, old + value)
DEFINE_ATOMIC(atomicMin, value < old ? value : old)
DEFINE_ATOMIC(atomicMax, value > old ? value : old)
DEFINE_ATOMIC(atomicOr, old | value)
DEFINE_ATOMIC(atomicAnd, (old & value))
DEFINE_ATOMIC(atomicExch, value)
#undef DEFINE_ATOMIC

template <typename T>
T atomicCAS(T* address, std::common_type_t<T> expected, std::common_type_t<T> value) {
  return emulator::atomically(address,
                              [=](T old) __attribute__((no_sanitize_thread)) { return old == expected ? value : old; });
}
