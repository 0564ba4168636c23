#include "cpu/base/bfloat16_product.h"

#include <ATen/Context.h>
#include <ATen/native/CPUBlas.h>

#include <algorithm>

#include "common/host_device.h"

namespace mylib::cpu {
namespace {

// Sizes are rounded up to these, so that few kernels are compiled.
constexpr int64_t kWidthStep = 16, kDepthStep = 32;

bool has_bfloat16_instructions() {
#if defined(__x86_64__)
  return active_isa() == Isa::kAvx512 && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// torch has no query for this, and may be built without oneDNN. The product also shows that it reads pairs of rows.
bool torch_multiplies_paired_rows() {
  const float a[] = {1, 2, 4, 8};
  float b[4 * kWidthStep], c[kWidthStep];
  for (int i = 0; i < 4 * kWidthStep; ++i) b[i] = i;
  try {
    BFloat16Product().multiply({c, kWidthStep}, Rows<const float>{a, 4}, {b, kWidthStep}, {1, kWidthStep, 4}, false);
  } catch (const std::exception&) {
    return false;
  }
  for (int i = 0; i < kWidthStep; ++i) {
    for (int k = 0; k < 4; ++k) c[i] -= a[k] * b[k * kWidthStep + i];
  }
  return std::count(c, c + kWidthStep, 0.f) == kWidthStep;
}

}  // namespace

bool BFloat16Product::is_available() {
  if (!at::globalContext().userEnabledMkldnn()) return false;
  static const bool works = has_bfloat16_instructions() && torch_multiplies_paired_rows();
  return works;
}

BFloat16Product::~BFloat16Product() {
  if (has_run_) at::native::cpublas::brgemm_release();
}

void BFloat16Product::multiply(Rows<float> c, Rows<const c10::BFloat16> a, Rows<const float> b, ProductSize size,
                               bool accumulate) {
  run(c, a, b, size.k, size, accumulate);
}

void BFloat16Product::multiply(Rows<float> c, Rows<const float> a, Rows<const float> b, ProductSize size,
                               bool accumulate) {
  const int64_t depth = round_up(size.k, kDepthStep);
  const Rows<c10::BFloat16> narrow = left_.with_room(size.m, depth);
  with_isa(
      [&](auto isa) { MatrixKernels<isa(), float>::write({narrow.data, at::kBFloat16, depth, 1}, a, size.m, size.k); });
  for (int64_t row = 0; depth > size.k && row < size.m; ++row) std::fill(narrow[row] + size.k, narrow[row + 1], 0.f);
  run(c, narrow, b, size.k, {size.m, size.n, depth}, accumulate);
}

void BFloat16Product::run(Rows<float> c, Rows<const c10::BFloat16> a, Rows<const float> b, int64_t b_rows,
                          ProductSize size, bool accumulate) {
  const int64_t width = round_up(size.n, kWidthStep);
  const Rows<uint32_t> pairs = right_.with_room(size.k / 2, width | kWidthStep);  // spread over the cache's sets
  with_isa([&](auto isa) { MatrixKernels<isa(), float>::pair_rows(pairs, b, b_rows, width); });
  std::fill(pairs[ceil_div<int64_t>(b_rows, 2)], pairs[size.k / 2], 0);
  at::native::cpublas::brgemm(size.m, width, size.k, a.pitch, pairs.pitch, c.pitch, accumulate, a.data,
                              reinterpret_cast<const c10::BFloat16*>(pairs.data), c.data);
  has_run_ = true;
}

}  // namespace mylib::cpu
