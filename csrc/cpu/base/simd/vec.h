// Vector types, and loads and stores that convert between a tensor's dtype and the type that kernels compute in.
//
// Only sources in simd/ include this. They put their helpers in an anonymous namespace or, in headers, in the inline
// namespace CPU_CAPABILITY, and have no global with a constructor: it would run on every CPU when the library loads.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <c10/core/ScalarType.h>

#include <cstdint>
#include <type_traits>

#include "common/numeric.h"
#include "cpu/base/isa.h"

namespace mylib {

template <typename T>
struct Math<at::vec::Vectorized<T>> {
  using V = at::vec::Vectorized<T>;

  static C10_ALWAYS_INLINE V select(V condition, V yes, V no) { return V::blendv(no, yes, condition); }
  static C10_ALWAYS_INLINE bool in_every_lane(V condition) { return (condition & V(1)).zero_mask() == 0; }
#if defined(__aarch64__)  // whose minimum and maximum pass on a NaN in either place
  static C10_ALWAYS_INLINE V lesser(V a, V b) { return select(b < a, b, a); }
  static C10_ALWAYS_INLINE V greater(V a, V b) { return select(a < b, b, a); }
#else
  static C10_ALWAYS_INLINE V lesser(V a, V b) { return at::vec::clamp_max(a, b); }
  static C10_ALWAYS_INLINE V greater(V a, V b) { return at::vec::clamp_min(a, b); }
#endif
  static C10_ALWAYS_INLINE V abs(V x) { return x.abs(); }
  static C10_ALWAYS_INLINE V floor(V x) { return x.floor(); }
  static C10_ALWAYS_INLINE V sqrt(V x) { return x.sqrt(); }
  static C10_ALWAYS_INLINE V exp(V x) { return x.exp(); }
  static C10_ALWAYS_INLINE V expm1(V x) { return x.expm1(); }
  static C10_ALWAYS_INLINE V log(V x) { return x.log(); }
  static C10_ALWAYS_INLINE V log1p(V x) { return x.log1p(); }
  static C10_ALWAYS_INLINE V atan(V x) { return x.atan(); }
  static C10_ALWAYS_INLINE V sin(V x) { return x.sin(); }
  static C10_ALWAYS_INLINE V cos(V x) { return x.cos(); }
  static C10_ALWAYS_INLINE V pow(V x, V exponent) { return x.pow(exponent); }
};

}  // namespace mylib

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

#if defined(CPU_CAPABILITY_AVX512)
constexpr Isa kIsa = Isa::kAvx512;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr Isa kIsa = Isa::kAvx2;
#else
constexpr Isa kIsa = Isa::kBaseline;
#endif

template <typename T>
using Vec = at::vec::Vectorized<T>;

template <typename T>
constexpr int64_t kLanes = Vec<T>::size();

using at::vec::fmadd;

// A whole vector of T from values stored as T or, for float, as a half type.
template <typename T, typename Stored>
C10_ALWAYS_INLINE Vec<T> load_as(const Stored* source) {
  if constexpr (std::is_same_v<T, Stored>) {
    return Vec<T>::loadu(source);
  } else {
    Vec<float> wide;
    if constexpr (std::is_same_v<Stored, c10::Half>) {
      at::vec::load_fp32_from_fp16(source, wide);
    } else {
      at::vec::load_fp32_from_bf16(source, wide);
    }
    return wide;
  }
}

// The first `count` lanes; the others are 0.
template <typename T, typename Stored>
C10_ALWAYS_INLINE Vec<T> load_as(const Stored* source, int64_t count) {
  if (count >= kLanes<T>) return load_as<T>(source);
  if constexpr (std::is_same_v<T, Stored>) {
    return Vec<T>::loadu(source, count);
  } else {
#if defined(CPU_CAPABILITY_AVX2)
    // at::vec would copy the values to memory, and wait for that copy. The masked load moves 32-bit pairs, so the last
    // value, which may have no partner, is inserted separately.
    if (count <= 0) return Vec<T>(0);
    const __m128i lane = _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7);
    const __m128i pairs =
        _mm_maskload_epi32(reinterpret_cast<const int*>(source), _mm_cmplt_epi16(lane, _mm_set1_epi16(count)));
    const __m128i last =
        _mm_and_si128(_mm_set1_epi16(source[count - 1].x), _mm_cmpeq_epi16(lane, _mm_set1_epi16(count - 1)));
    const __m128i values = _mm_or_si128(pairs, last);
    return load_as<T>(reinterpret_cast<const Stored*>(&values));
#else
    return std::get<0>(at::vec::convert_to_float<Stored>(Vec<Stored>::loadu(source, count)));
#endif
  }
}

// Stores the first `count` lanes, at most a whole vector.
template <typename T, typename Stored>
C10_ALWAYS_INLINE void store_as(Stored* target, const Vec<T>& value, int64_t count = kLanes<T>) {
  if constexpr (std::is_same_v<T, Stored>) {
    count >= kLanes<T> ? value.store(target) : value.store(target, count);
  } else {
    const auto narrow = at::vec::convert_from_float<Stored>(value, value);
    count >= kLanes<T> ? narrow.store(target, kLanes<T>) : narrow.store(target, count);
  }
}

// Calls `body(Stored{})` with the element type of a tensor of `dtype` that is computed in T.
template <typename T, typename Body>
C10_ALWAYS_INLINE void with_stored_type(c10::ScalarType dtype, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == c10::ScalarType::Half) return body(c10::Half{});
    if (dtype == c10::ScalarType::BFloat16) return body(c10::BFloat16{});
  }
  body(T{});
}

// Copies `count` adjacent values, converting between T and a stored type in either direction.
template <typename T, typename Target, typename Source>
C10_ALWAYS_INLINE void convert_row(Target* target, const Source* source, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) store_as(target + i, load_as<T>(source + i));
  if (i < count) store_as(target + i, load_as<T>(source + i, count - i), count - i);
}

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
