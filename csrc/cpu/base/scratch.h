#pragma once

#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace mylib::cpu {

constexpr size_t kHugePage = 2 << 20, kLeastBytesOnHugePages = 2 * kHugePage;

// Asks for huge pages behind a large buffer that has not been written yet: page faults would outweigh the kernel.
void advise_huge_pages(void* data, size_t bytes);

// An uninitialised array, aligned for any vector, that lives for one call.
template <typename T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(int64_t count) : data_(static_cast<T*>(c10::alloc_cpu(count * sizeof(T)))) {
    advise_huge_pages(data_.get(), count * sizeof(T));
  }

  T* data() const { return data_.get(); }
  T& operator[](int64_t index) const { return data_.get()[index]; }

 private:
  struct Free {
    void operator()(T* data) const { c10::free_cpu(data); }
  };
  std::unique_ptr<T, Free> data_;
};

}  // namespace mylib::cpu
