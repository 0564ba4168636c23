// Answers cpu/isa.cpp in torch's place, as a CPU with AVX-512 would. torch's own kernels are not affected.
#include <ATen/Version.h>

#include <cstdlib>
#include <string>

std::string at::get_cpu_capability() {
  const char* setting = std::getenv("ATEN_CPU_CAPABILITY");
  const std::string limit = setting ? setting : "";
  return limit == "default" ? "DEFAULT" : limit == "avx2" ? "AVX2" : "AVX512";
}
