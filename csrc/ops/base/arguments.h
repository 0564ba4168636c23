// Checks that many operators share. `op` and `name` go into the message. All hold on symbolic sizes.
#pragma once

#include <ATen/core/Tensor.h>

// A condition on symbolic sizes, such as `a.sym_eq(b)`. Where tracing cannot decide it, it is left to the kernel.
#define MYLIB_CHECK_SIZES(condition, ...) TORCH_CHECK_VALUE((condition).expect_true(__FILE__, __LINE__), __VA_ARGS__)

namespace mylib::checks {

// `layout` is the expected shape in words, such as "[N, C, H, W]".
void check_rank(const char* op, const char* name, const at::Tensor& tensor, int64_t rank, const char* layout);

void check_shape(const char* op, const char* name, const at::Tensor& tensor, c10::SymIntArrayRef expected);

// float64, float32, float16 or bfloat16.
void check_floating(const char* op, const char* name, const at::Tensor& tensor);

// One of the four floating types, or an integer type.
void check_coordinates(const char* op, const char* name, const at::Tensor& tensor);

void check_same_device(const char* op, const char* name, const at::Tensor& tensor, const char* other_name,
                       const at::Tensor& other);

}  // namespace mylib::checks
