#include "cpu/base/pages.h"

#include <algorithm>
#include <cstring>

#include "common/host_device.h"
#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"

namespace mylib::cpu {
namespace {

constexpr size_t kPage = 4096, kLeastPiece = 256 << 10;
constexpr size_t kLeastFreshBytes = 32 << 20;  // the allocator reuses the memory of smaller tensors

// Calls `body(begin, bytes)` in parallel for the tensor's memory, cut into pieces. The first lacks `lead` bytes.
void for_pieces(const at::Tensor& tensor, size_t piece, size_t lead, c10::function_ref<void(char*, size_t)> body) {
  if (tensor.nbytes() == 0) return;
  char* const data = static_cast<char*>(tensor.mutable_data_ptr());
  const size_t end = lead + tensor.nbytes();
  const auto run = [&](int64_t i) {
    const size_t from = std::max(i * piece, lead), to = std::min((i + 1) * piece, end);
    body(data + (from - lead), to - from);
  };
  parallel_tasks(ceil_div(end, piece), run, tensor.nbytes() > piece);
}

// Cuts at the addresses that are multiples of `piece`.
void for_aligned_pieces(const at::Tensor& tensor, size_t piece, c10::function_ref<void(char*, size_t)> body) {
  for_pieces(tensor, piece, reinterpret_cast<uintptr_t>(tensor.mutable_data_ptr()) % piece, body);
}

void for_stretch_of_each_thread(const at::Tensor& tensor, c10::function_ref<void(char*, size_t)> body) {
  for_pieces(tensor, std::max(kLeastPiece, ceil_div<size_t>(tensor.nbytes(), thread_count())), 0, body);
}

bool has_huge_pages(const at::Tensor& output) {
  return output.nbytes() >= kLeastBytesOnHugePages;
}

}  // namespace

void fill_bytes(const at::Tensor& output, int value) {
  for_aligned_pieces(output, has_huge_pages(output) ? kHugePage : kLeastPiece,
                     [&](char* begin, size_t bytes) { std::memset(begin, value, bytes); });
}

void clear(const at::Tensor& output) {
  for_stretch_of_each_thread(output, [](char* begin, size_t bytes) { std::memset(begin, 0, bytes); });
}

void map_huge_pages(const at::Tensor& output) {
  if (has_huge_pages(output)) for_aligned_pieces(output, kHugePage, [](char* begin, size_t) { *begin = 0; });
}

void map_fresh_pages(const at::Tensor& output) {
  if (thread_count() == 1 || output.nbytes() < kLeastFreshBytes) return;
  for_stretch_of_each_thread(output, [](char* begin, size_t bytes) {
    for (size_t byte = 0; byte < bytes; byte += kPage) begin[byte] = 0;
  });
}

}  // namespace mylib::cpu
