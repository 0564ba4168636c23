#include "cpu/base/isa.h"

#include <ATen/Version.h>
#include <torch/library.h>

#include <string>

namespace mylib::cpu {

Isa active_isa() {
  static const Isa isa = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? Isa::kAvx512 : name == "AVX2" ? Isa::kAvx2 : Isa::kBaseline;
  }();
  return isa;
}

namespace {

std::string instruction_set() {
#if defined(__aarch64__)
  return "NEON";
#else
  return active_isa() == Isa::kAvx512 ? "AVX512" : active_isa() == Isa::kAvx2 ? "AVX2" : "baseline";
#endif
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("_instruction_set() -> str", TORCH_FN(instruction_set));
}

}  // namespace mylib::cpu
