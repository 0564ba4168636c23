// An emulator for the CUDA execution model on the host: the part that kernels call into.
//
// Blocks run one after another. A block's threads are fibers, each of which runs until it has to wait, so one thread
// gets as far ahead of the others as the barriers allow. The order of both is set by the test.
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Launch {
  dim3 blocks, threads;
  size_t shared_bytes;
  void (*run_thread)(const void* closure);
  const void* closure;  // the kernel and its arguments
  size_t closure_bytes;
};

// Runs the whole grid. Returns what went wrong, or null.
const char* run(const Launch& launch);

// Ends the launch from inside a kernel.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// Waits for the block, and counts its threads whose predicate holds.
int meet_block(bool predicate, int line);

// Waits for the lanes in `mask`, and returns what each lane brought (all ones for the others).
const uint64_t* meet_warp(unsigned mask, uint64_t value, int line);

int lane();

// Whether kernels take the paths of sm_90 and later.
bool has_vector_atomics();

// In a shuffled order, now and then lets the other threads run.
void maybe_yield();

// Fails unless the kernel may write there.
void check_store(const void* address, size_t bytes);

}  // namespace emulator
