// Compressed run lengths as one string, with a line for each mask.
//
// Python joins and splits a string far faster than it fills and reads tensors, which is most of the time that small
// masks take.
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <algorithm>
#include <string>

#include "mylib/binary_masks.h"

namespace mylib::ops {
namespace {

std::string encode_lines(const at::Tensor& masks) {
  const auto [counts, spans] = encode_rle(masks, /*compressed=*/true);
  const at::Tensor characters = counts.cpu(), bounds = spans.cpu();
  std::string text(characters.numel() + bounds.size(0), '\n');
  const auto* first = static_cast<const char*>(characters.const_data_ptr());
  char* line = text.data();
  for (const int64_t *span = bounds.const_data_ptr<int64_t>(), *end = span + bounds.numel(); span != end; span += 2) {
    line = std::copy(first + span[0], first + span[1], line) + 1;
  }
  return text;
}

// Line breaks separate the masks. Unlike in the result of `encode_lines`, none follows the last.
at::Tensor decode_lines(std::string_view text, c10::SymIntArrayRef size) {
  const at::Tensor counts = at::detail::empty_cpu({static_cast<int64_t>(text.size())}, at::kByte);
  const at::Tensor spans = at::detail::empty_cpu({std::count(text.begin(), text.end(), '\n') + 1, 2}, at::kLong);
  std::copy(text.begin(), text.end(), static_cast<char*>(counts.mutable_data_ptr()));
  int64_t* span = spans.mutable_data_ptr<int64_t>();
  for (size_t start = 0, end; start <= text.size(); start = end + 1) {
    end = std::min(text.find('\n', start), text.size());
    *span++ = start, *span++ = end;
  }
  return decode_rle(counts, spans, size);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def("_encode_rle_lines(Tensor masks) -> str", encode_lines);
  m.def("_decode_rle_lines(str text, SymInt[2] size) -> Tensor", decode_lines);
}

}  // namespace mylib::ops
