// The first writes to a new, dense tensor. Threads take whole pages, or they would queue for the same fresh ones.
#pragma once

#include <ATen/core/Tensor.h>

namespace mylib::cpu {

// Sets every byte.
void fill_bytes(const at::Tensor& output, int value);

// Zeroes it in one stretch for each thread, which keeps more threads busy than whole huge pages would.
void clear(const at::Tensor& output);

// Maps the huge pages, each from one thread. Threads that fault on the same one would all clear it.
void map_huge_pages(const at::Tensor& output);

// Maps the pages of any size, if the tensor is too large for the allocator to have reused its memory.
void map_fresh_pages(const at::Tensor& output);

}  // namespace mylib::cpu
