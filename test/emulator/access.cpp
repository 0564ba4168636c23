// Checks each load and store of a kernel. The kernels are compiled with the sanitizers' instrumentation but linked to
// the hooks below, which know exactly which bytes are device memory: a pointer into the host's heap is a fault too.
#include "access.h"

#include <cuda_runtime.h>
#include <link.h>

#include <cstring>
#include <map>

namespace mylib::cuda {
thread_local uint4 dynamic_shared_memory[emulator::memory::kDynamicSharedBytes / sizeof(uint4)];
}

namespace emulator::memory {
namespace {

struct Range {
  uintptr_t start = 0;
  size_t bytes = 0;

  Range() = default;
  Range(const void* start, size_t bytes) : start(reinterpret_cast<uintptr_t>(start)), bytes(bytes) {}
  bool holds(uintptr_t address, size_t size) const {
    return address - start < bytes && size <= start + bytes - address;
  }
};

std::map<uintptr_t, Range> allocations;
Range stack, arguments, constants, shared, dynamic_shared, dynamic_shared_room;
bool in_kernel = false;

// __shared__ stands for thread_local, so shared memory is this library's thread-local segment.
int find_own_segments(dl_phdr_info* library, size_t, void*) {
  Range image(reinterpret_cast<void*>(library->dlpi_addr), 0), thread_locals;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const auto& segment = library->dlpi_phdr[i];
    if (segment.p_type == PT_LOAD) image.bytes = segment.p_vaddr + segment.p_memsz;
    if (segment.p_type == PT_TLS) thread_locals = Range(library->dlpi_tls_data, segment.p_memsz);
  }
  if (!thread_locals.holds(dynamic_shared_room.start, 1)) return 0;
  constants = image;
  shared = thread_locals;
  return 1;
}

bool is_allocated(uintptr_t address, size_t size) {
  const auto after = allocations.upper_bound(address);
  return after != allocations.begin() && std::prev(after)->second.holds(address, size);
}

void check(uintptr_t address, size_t size, bool is_store) {
  if (!in_kernel || stack.holds(address, size)) return;
  if (!is_store && (constants.holds(address, size) || arguments.holds(address, size))) return;
  const bool allowed = dynamic_shared_room.holds(address, 1)
                           ? dynamic_shared.holds(address, size)
                           : shared.holds(address, size) || is_allocated(address, size);
  if (!allowed) fail("%s of %zu bytes out of bounds", is_store ? "store" : "load", size);
  if (is_store) maybe_yield();  // between a read and its write, so that a missing atomic loses updates
}

struct SourceLocation {
  const char* file;
  unsigned line;
};

}  // namespace

void begin_launch(const Launch& launch) {
  arguments = Range(launch.closure, launch.closure_bytes);
  dynamic_shared = Range(mylib::cuda::dynamic_shared_memory, launch.shared_bytes);
  dynamic_shared_room = Range(mylib::cuda::dynamic_shared_memory, kDynamicSharedBytes);
  if (!shared.holds(dynamic_shared_room.start, 1)) dl_iterate_phdr(find_own_segments, nullptr);
  std::memset(reinterpret_cast<void*>(shared.start), 0xff, shared.bytes);  // NaN, or -1
}

void enter_thread(const void* thread_stack, size_t bytes) {
  stack = Range(thread_stack, bytes);
  in_kernel = true;
}

void leave_thread() {
  in_kernel = false;
}

extern "C" {

void emulator_add_allocation(const void* start, size_t bytes) {
  if (bytes > 0) allocations[reinterpret_cast<uintptr_t>(start)] = Range(start, bytes);
}

void emulator_remove_allocation(const void* start) {
  allocations.erase(reinterpret_cast<uintptr_t>(start));
}

void emulator_clear_allocations() {
  allocations.clear();
}

#pragma GCC visibility push(hidden)

#define DEFINE_HOOKS(size)                     \
  void __tsan_read##size(uintptr_t address) {  \
    check(address, size, false);               \
  }                                            \
  void __tsan_write##size(uintptr_t address) { \
    check(address, size, true);                \
  }
DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)

void __tsan_read_range(uintptr_t address, size_t size) {
  check(address, size, false);
}

void __tsan_write_range(uintptr_t address, size_t size) {
  check(address, size, true);
}

void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}

void __ubsan_handle_type_mismatch_v1(const SourceLocation* where, uintptr_t) {
  if (in_kernel) fail("misaligned address at %s:%u", where->file, where->line);
}

void __ubsan_handle_out_of_bounds(const SourceLocation* where, uintptr_t) {
  if (in_kernel) fail("array index out of bounds at %s:%u", where->file, where->line);
}

#pragma GCC visibility pop

}  // extern "C"
}  // namespace emulator::memory

void emulator::check_store(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) fail("misaligned address of an atomic");
  memory::check(reinterpret_cast<uintptr_t>(address), bytes, true);
}
