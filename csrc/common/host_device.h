#pragma once

// For functions that the CPU and CUDA kernels both compile.
#if defined(__CUDACC__)
#define MYLIB_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define MYLIB_HOST_DEVICE inline
#endif

namespace mylib {

template <typename Int>
MYLIB_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename Int>
MYLIB_HOST_DEVICE constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace mylib
