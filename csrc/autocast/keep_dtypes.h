#pragma once

#include <torch/library.h>

namespace mylib::autocast {

// The rule of an operator that autocast leaves alone, down to the ATen calls inside its kernels.
// Register it for both AutocastCPU and AutocastCUDA: `m.impl("nms", keep_dtypes())`.
torch::CppFunction keep_dtypes();

}  // namespace mylib::autocast
