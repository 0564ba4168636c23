#include <ATen/EmptyTensor.h>

#include "cpu/base/scratch.h"
#include "cpu/base/tensors.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace mylib::cpu {

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  if (bytes < kLeastBytesOnHugePages) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1), end = (address + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a refusal only costs speed
#endif
}

at::Tensor empty_output(at::IntArrayRef sizes, at::ScalarType dtype, at::MemoryFormat format) {
  at::Tensor output = at::detail::empty_cpu(sizes, dtype, /*pin_memory=*/false, format);
  advise_huge_pages(output.mutable_data_ptr(), output.nbytes());
  return output;
}

}  // namespace mylib::cpu
