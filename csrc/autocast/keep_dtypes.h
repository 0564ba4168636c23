#pragma once

#include <torch/library.h>

#include <initializer_list>

namespace mylib::autocast {

// Gives each operator the rule that leaves it alone, down to the ATen calls inside its kernels.
void keep_dtypes(torch::Library& m, std::initializer_list<const char*> names);

}  // namespace mylib::autocast

// That rule on the CPU and on CUDA: `MYLIB_KEEP_DTYPES("nms", "batched_nms");`.
#define MYLIB_KEEP_DTYPES(...)                        \
  TORCH_LIBRARY_IMPL(mylib, AutocastCPU, m) {         \
    ::mylib::autocast::keep_dtypes(m, {__VA_ARGS__}); \
  }                                                   \
  TORCH_LIBRARY_IMPL(mylib, AutocastCUDA, m) {        \
    ::mylib::autocast::keep_dtypes(m, {__VA_ARGS__}); \
  }                                                   \
  static_assert(true, "takes the semicolon")
