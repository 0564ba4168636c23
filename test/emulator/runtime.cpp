// Takes the place of csrc/cuda/base/runtime.cpp, and makes what an operator allocates count as device memory.
#include "cuda/base/runtime.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "access.h"

namespace {

thread_local bool in_operator = false;
int synchronisations = 0;
int multiprocessors = 1;

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    if (in_operator && bytes > 0) {
      std::memset(data, 0xff, bytes);  // an element that no kernel writes is NaN, or -1
      emulator::memory::emulator_add_allocation(data, bytes);
    }
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }

 private:
  static void release(void* data) {
    if (in_operator) emulator::memory::emulator_remove_allocation(data);
    c10::free_cpu(data);
  }
};

}  // namespace

extern "C" C10_EXPORT void emulator_set_multiprocessors(int count) {
  multiprocessors = count;
}

extern "C" C10_EXPORT void emulator_begin_operator() {
  static auto* const allocator = new DeviceAllocator;  // tensors may outlive this library's statics
  c10::SetCPUAllocator(allocator, /*priority=*/1);
  in_operator = true;
  synchronisations = 0;
}

// Returns how often the operator waited for the device.
extern "C" C10_EXPORT int emulator_end_operator() {
  in_operator = false;
  emulator::memory::emulator_clear_allocations();
  return synchronisations;
}

namespace mylib::cuda::detail {

Stream current_stream() {
  return {nullptr, multiprocessors};
}

void copy_to_host(void* target, const void* on_device, size_t bytes) {
  ++synchronisations;
  std::memcpy(target, on_device, bytes);
}

}  // namespace mylib::cuda::detail
