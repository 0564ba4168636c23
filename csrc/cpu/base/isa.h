// The run-time choice of instruction set.
//
// A header in simd/ declares `template <Isa, typename T> struct XKernels { static void f(...); };`. Its source, which
// is compiled once for each set, defines the members and ends with `template struct XKernels<kIsa, float>;`.
#pragma once

#include <type_traits>

namespace mylib::cpu {

// The baseline is NEON on aarch64.
enum class Isa { kBaseline, kAvx2, kAvx512 };

// The set that torch uses, so ATEN_CPU_CAPABILITY lowers it.
Isa active_isa();

// Returns `body(isa)`, where `isa()` is a constant: `with_isa([&](auto isa) { XKernels<isa(), float>::f(...); })`.
template <typename Body>
decltype(auto) with_isa(Body&& body) {
#if defined(__x86_64__) || defined(_M_X64)
  if (active_isa() == Isa::kAvx512) return body(std::integral_constant<Isa, Isa::kAvx512>{});
  if (active_isa() == Isa::kAvx2) return body(std::integral_constant<Isa, Isa::kAvx2>{});
#endif
  return body(std::integral_constant<Isa, Isa::kBaseline>{});
}

}  // namespace mylib::cpu
