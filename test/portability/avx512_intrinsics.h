// The AVX-512 intrinsics that the SIMD sources reach through at::vec, for a CPU with AVX2.
//
// They are in at::vec's namespace, where they hide the compiler's. The others still parse, and one that a kernel starts
// to use fails to compile with "target specific option mismatch": add it here.
#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

// Only now, or <immintrin.h> would not mark its functions as needing AVX-512. <sleef.h> asks for it.
#define __AVX512F__ 1
#include <sleef.h>

namespace at::vec {
namespace emulated {

template <typename Vector>
Vector load(const void* source) {
  Vector result;
  std::memcpy(&result, source, sizeof(result));
  return result;
}

// Under UBSan, GCC 12 miscompiles some subscripts of vector expressions.
template <typename T, typename Vector>
T lane(const Vector& vector, int index) {
  return load<T>(reinterpret_cast<const T*>(&vector) + index);
}

// Lane i is `lane(i)`. Not inlined, which would take minutes to compile in the unrolled kernels.
template <typename Vector, typename T, typename Lane>
[[gnu::noinline]] Vector generate(Lane lane) {
  T result[sizeof(Vector) / sizeof(T)];
  for (int i = 0; i < sizeof(Vector) / sizeof(T); ++i) result[i] = lane(i);
  return load<Vector>(result);
}

// Applies an AVX2 instruction to each half, so that NaN and rounding are the hardware's.
template <typename Half, typename Vector, typename Operation, typename... Rest>
Vector by_halves(Operation operation, const Vector& first, const Rest&... rest) {
  return generate<Vector, Half>([&](int i) { return operation(lane<Half>(first, i), lane<Half>(rest, i)...); });
}

// Bit i is `test(i)`.
template <typename T, typename Test>
[[gnu::noinline]] uint32_t mask_of(Test test) {
  uint32_t mask = 0;
  for (int i = 0; i < 64 / sizeof(T); ++i) mask |= uint32_t{test(i)} << i;
  return mask;
}

template <typename T>
bool compare(T a, T b, int predicate) {
  // For each predicate, a bit for each relation under which it holds: less, equal, greater, unordered.
  constexpr int kFloats[] = {2, 1, 3, 8, 13, 14, 12, 7, 10, 9, 11, 0, 5, 6, 4, 15};
  constexpr int kIntegers[] = {2, 1, 3, 0, 5, 6, 4, 7};
  const int relation = a < b ? 0 : a == b ? 1 : a > b ? 2 : 3;
  return (std::is_integral_v<T> ? kIntegers[predicate] : kFloats[predicate % 16]) >> relation & 1;
}

}  // namespace emulated

#define MYLIB_LANES(V, T, lane) emulated::generate<V, T>([&](int i) { return lane; })

// A masked load or store touches no memory in its other lanes.
#define MYLIB_ANY_LANES(x, V, T)                                                                                \
  inline V _mm512_set1_##x(T a) {                                                                               \
    return MYLIB_LANES(V, T, a);                                                                                \
  }                                                                                                             \
  template <typename... Values>                                                                                 \
  V _mm512_set_##x(Values... values) {                                                                          \
    const T all[64 / sizeof(T)] = {T(values)...};                                                               \
    return MYLIB_LANES(V, T, all[sizeof...(values) - 1 - i]);                                                   \
  }                                                                                                             \
  inline V _mm512_mask_blend_##x(uint32_t k, V a, V b) {                                                        \
    return MYLIB_LANES(V, T, emulated::lane<T>(k >> i & 1 ? b : a, i));                                         \
  }                                                                                                             \
  inline V _mm512_mask_set1_##x(V a, uint32_t k, T b) {                                                         \
    return _mm512_mask_blend_##x(k, a, _mm512_set1_##x(b));                                                     \
  }                                                                                                             \
  inline V _mm512_maskz_loadu_##x(uint32_t k, const void* p) {                                                  \
    return MYLIB_LANES(V, T, k >> i & 1 ? emulated::load<T>((const T*)p + i) : T(0));                           \
  }                                                                                                             \
  inline void _mm512_mask_storeu_##x(void* p, uint32_t k, V a) {                                                \
    for (int i = 0; i < 64 / sizeof(T); ++i)                                                                    \
      if (k >> i & 1) std::memcpy((T*)p + i, (T*)&a + i, sizeof(T));                                            \
  }                                                                                                             \
  inline uint32_t _mm512_cmp_##x##_mask(V a, V b, int predicate) {                                              \
    return emulated::mask_of<T>(                                                                                \
        [&](int i) { return emulated::compare(emulated::lane<T>(a, i), emulated::lane<T>(b, i), predicate); }); \
  }

#define MYLIB_HALVES(Half, instruction, ...) \
  emulated::by_halves<Half>([](auto... halves) { return instruction(halves...); }, __VA_ARGS__)
#define MYLIB_BINARY(name, V, Half)                 \
  inline V _mm512_##name(V a, V b) {                \
    return MYLIB_HALVES(Half, _mm256_##name, a, b); \
  }

#define MYLIB_FLOAT_LANES(x, V, Half, T, Index)                                                                 \
  MYLIB_ANY_LANES(x, V, T);                                                                                     \
  MYLIB_BINARY(add_##x, V, Half);                                                                               \
  MYLIB_BINARY(sub_##x, V, Half);                                                                               \
  MYLIB_BINARY(mul_##x, V, Half);                                                                               \
  MYLIB_BINARY(div_##x, V, Half);                                                                               \
  MYLIB_BINARY(min_##x, V, Half);                                                                               \
  MYLIB_BINARY(max_##x, V, Half);                                                                               \
  MYLIB_BINARY(and_##x, V, Half);                                                                               \
  MYLIB_BINARY(andnot_##x, V, Half);                                                                            \
  MYLIB_BINARY(xor_##x, V, Half);                                                                               \
  inline V _mm512_sqrt_##x(V a) {                                                                               \
    return MYLIB_HALVES(Half, _mm256_sqrt_##x, a);                                                              \
  }                                                                                                             \
  MYLIB_BINARY(or_##x, V, Half);                                                                                \
  inline V _mm512_fmadd_##x(V a, V b, V c) {                                                                    \
    return MYLIB_HALVES(Half, _mm256_fmadd_##x, a, b, c);                                                       \
  }                                                                                                             \
  inline V _mm512_floor_##x(V a) {                                                                              \
    return emulated::by_halves<Half>([](Half h) { return _mm256_floor_##x(h); }, a);                            \
  }                                                                                                             \
  inline V _mm512_setzero_##x() {                                                                               \
    return V{};                                                                                                 \
  }                                                                                                             \
  inline V _mm512_loadu_##x(const void* p) {                                                                    \
    return emulated::load<V>(p);                                                                                \
  }                                                                                                             \
  inline void _mm512_storeu_##x(void* p, V a) {                                                                 \
    std::memcpy(p, &a, sizeof(a));                                                                              \
  }                                                                                                             \
  inline V _mm512_castsi512_##x(__m512i a) {                                                                    \
    return V(a);                                                                                                \
  }                                                                                                             \
  inline __m512i _mm512_cast##x##_si512(V a) {                                                                  \
    return __m512i(a);                                                                                          \
  }                                                                                                             \
  inline V _mm512_mask_permutex2var_##x(V a, uint32_t k, __m512i index, V b) {                                  \
    const V pair[] = {a, b};                                                                                    \
    return _mm512_mask_blend_##x(                                                                               \
        k, a, MYLIB_LANES(V, T, emulated::lane<T>(pair, emulated::lane<Index>(index, i) % (128 / sizeof(T))))); \
  }

MYLIB_FLOAT_LANES(ps, __m512, __m256, float, uint32_t)
MYLIB_FLOAT_LANES(pd, __m512d, __m256d, double, uint64_t)
MYLIB_ANY_LANES(epi16, __m512i, int16_t)
MYLIB_ANY_LANES(epi32, __m512i, int32_t)
MYLIB_ANY_LANES(epi64, __m512i, int64_t)
MYLIB_BINARY(add_epi32, __m512i, __m256i)
MYLIB_BINARY(add_epi64, __m512i, __m256i)
MYLIB_BINARY(min_epi32, __m512i, __m256i)
MYLIB_BINARY(max_epi32, __m512i, __m256i)
MYLIB_BINARY(packus_epi32, __m512i, __m256i)
MYLIB_BINARY(mullo_epi32, __m512i, __m256i)
MYLIB_BINARY(sllv_epi32, __m512i, __m256i)

// torch's own copies of these are AVX-512 machine code.
#define MYLIB_SLEEF(name, float_accuracy)                                       \
  template <typename... Rest>                                                   \
  __m512 Sleef_##name##f16_##float_accuracy(__m512 a, Rest... rest) {           \
    return MYLIB_HALVES(__m256, Sleef_##name##f8_##float_accuracy, a, rest...); \
  }                                                                             \
  template <typename... Rest>                                                   \
  __m512d Sleef_##name##d8_u10(__m512d a, Rest... rest) {                       \
    return MYLIB_HALVES(__m256d, Sleef_##name##d4_u10, a, rest...);             \
  }
MYLIB_SLEEF(atan, u10)
MYLIB_SLEEF(cos, u35)
MYLIB_SLEEF(sin, u35)
MYLIB_SLEEF(exp, u10)
MYLIB_SLEEF(expm1, u10)
MYLIB_SLEEF(log, u10)
MYLIB_SLEEF(log1p, u10)
MYLIB_SLEEF(pow, u10)

inline __m512i _mm512_mullo_epi64(__m512i a, __m512i b) {
  return __m512i(__v8du(a) * __v8du(b));
}
inline __m512i _mm512_min_epi64(__m512i a, __m512i b) {
  return MYLIB_LANES(__m512i, int64_t, a[i] < b[i] ? a[i] : b[i]);
}
inline __m512i _mm512_max_epi64(__m512i a, __m512i b) {
  return MYLIB_LANES(__m512i, int64_t, a[i] > b[i] ? a[i] : b[i]);
}
inline __m512i _mm512_cvttps_epi32(__m512 a) {
  return MYLIB_LANES(__m512i, int32_t, _mm_cvttss_si32(_mm_set_ss(a[i])));
}
inline __m512i _mm512_cvtpd_epi64(__m512d a) {
  return MYLIB_LANES(__m512i, int64_t, _mm_cvtsd_si64(_mm_set_sd(a[i])));
}

inline __m512i _mm512_loadu_si512(const void* p) {
  return emulated::load<__m512i>(p);
}
inline void _mm512_storeu_si512(void* p, __m512i a) {
  std::memcpy(p, &a, sizeof(a));
}
inline __m512i _mm512_and_si512(__m512i a, __m512i b) {
  return a & b;
}
inline __m512i _mm512_slli_epi32(__m512i a, int n) {
  return __m512i(__v16su(a) << n);
}
inline __m512i _mm512_srli_epi32(__m512i a, int n) {
  return __m512i(__v16su(a) >> n);
}
inline uint32_t _mm512_cmplt_epi32_mask(__m512i a, __m512i b) {
  return _mm512_cmp_epi32_mask(a, b, _MM_CMPINT_LT);
}
inline uint32_t _mm512_cmplt_epi64_mask(__m512i a, __m512i b) {
  return _mm512_cmp_epi64_mask(a, b, _MM_CMPINT_LT);
}
inline uint32_t _mm512_cmpeq_epi32_mask(__m512i a, __m512i b) {
  return _mm512_cmp_epi32_mask(a, b, _MM_CMPINT_EQ);
}
inline uint32_t _mm512_cmpeq_epi64_mask(__m512i a, __m512i b) {
  return _mm512_cmp_epi64_mask(a, b, _MM_CMPINT_EQ);
}
inline float _mm512_cvtss_f32(__m512 a) {
  return a[0];
}
inline __m512i _mm512_cvtepu16_epi32(__m256i a) {
  return MYLIB_LANES(__m512i, int32_t, emulated::lane<uint16_t>(a, i));
}
inline __m512 _mm512_cvtph_ps(__m256i a) {
  return MYLIB_LANES(__m512, float, _cvtsh_ss(emulated::lane<uint16_t>(a, i)));
}
// at::vec asks only for rounding to nearest.
inline __m256i _mm512_cvtps_ph(__m512 a, int) {
  return MYLIB_LANES(__m256i, uint16_t, _cvtss_sh(a[i], 0));
}
// The upper half is undefined, so it gets a value that would be noticed.
inline __m512i _mm512_castsi256_si512(__m256i a) {
  return MYLIB_LANES(__m512i, int64_t, i < 4 ? a[i] : -1);
}
inline __m256i _mm512_extracti32x8_epi32(__m512i a, int half) {
  return MYLIB_LANES(__m256i, int64_t, a[4 * half + i]);
}
inline __m512 _mm512_insertf32x8(__m512 a, __m256 b, int half) {
  return MYLIB_LANES(__m512, float, i / 8 == half ? b[i % 8] : a[i]);
}
inline __m512i _mm512_permutexvar_epi64(__m512i index, __m512i a) {
  return MYLIB_LANES(__m512i, int64_t, a[index[i] & 7]);
}
inline __m512 _mm512_shuffle_ps(__m512 a, __m512 b, int order) {
  return MYLIB_LANES(__m512, float, emulated::lane<float>(i % 4 < 2 ? a : b, i / 4 * 4 + (order >> i % 4 * 2 & 3)));
}
inline __m512 _mm512_shuffle_f32x4(__m512 a, __m512 b, int order) {
  return MYLIB_LANES(__m512, float, emulated::lane<float>(i < 8 ? a : b, (order >> i / 4 * 2 & 3) * 4 + i % 4));
}

}  // namespace at::vec

namespace mylib::cpu {
using at::vec::_mm512_cmp_ps_mask, at::vec::_mm512_mask_blend_ps, at::vec::_mm512_mask_permutex2var_ps;
}

// Where c10::Half converts single values.
namespace torch::headeronly::vec {
using at::vec::_mm512_cvtph_ps, at::vec::_mm512_cvtps_ph, at::vec::_mm512_cvtss_f32, at::vec::_mm512_set1_ps;
}

#include "precompiled/simd.h"
