// From a tensor of binary masks to bits, one mask at a time.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "cpu/base/scratch.h"
#include "cpu/masks/simd/bits.h"

namespace mylib::cpu {

// As pycocotools gives them. An operator that can work on the transposed masks then needs no copy.
inline bool is_stored_by_columns(const at::Tensor& masks) {
  return masks.stride(1) == 1 && masks.stride(2) > 1 && masks.size(2) > 1;
}

// The masks as [N, 1, H * W], joined row by row or column by column. It is a view where the strides allow.
inline at::Tensor in_one_row(const at::Tensor& masks, bool by_columns) {
  const int64_t area = masks.size(1) * masks.size(2);
  if (masks.size(1) == 1) return masks;
  const bool as_stored = masks.is_contiguous() && (!by_columns || masks.size(2) == 1);
  return (as_stored || !by_columns ? masks : masks.mT()).reshape({masks.size(0), 1, area});
}

// [N, H, W] masks. They are read in place if the pixels of a row are adjacent, and otherwise from a copy.
class MaskStack {
 public:
  explicit MaskStack(const at::Tensor& masks)
      : masks_(is_read_in_place(masks) ? masks : masks.to(at::kBool, false, true, at::MemoryFormat::Contiguous)),
        first_{masks_.const_data_ptr(), masks_.size(1),        masks_.size(2),
               masks_.stride(1),        masks_.element_size(), masks_.is_floating_point()},
        mask_stride_(masks_.stride(0)) {}

  int64_t count() const { return masks_.size(0); }
  int64_t height() const { return first_.height; }
  int64_t width() const { return first_.width; }
  bool is_worth_threads() const { return count() * height() * (width() + kPixelsPerRow) >= kFewestPixelsForThreads; }

  MaskRows rows(int64_t mask, int64_t top, int64_t bottom) const {
    const int64_t offset = height() && width() ? (mask * mask_stride_ + top * first_.stride) * first_.pixel_size : 0;
    MaskRows rows = first_;
    rows.data = static_cast<const char*>(first_.data) + offset, rows.height = bottom - top;
    return rows;
  }

  MaskRows operator[](int64_t mask) const { return rows(mask, 0, height()); }

 private:
  static constexpr int64_t kFewestPixelsForThreads = 1 << 18;
  static constexpr int64_t kPixelsPerRow = 16;  // Starting a row costs at least as much as reading this many.

  static bool is_read_in_place(const at::Tensor& masks) {
    const at::ScalarType dtype = masks.scalar_type();
    const bool has_plain_zero = c10::isIntegralType(dtype, /*includeBool=*/true) || dtype == at::kFloat ||
                                dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16;
    return has_plain_zero && (masks.stride(2) == 1 || masks.size(2) <= 1);
  }

  at::Tensor masks_;
  MaskRows first_;
  int64_t mask_stride_;
};

// A thread's room for the bits of one mask.
class BitPlane {
 public:
  BitPlane(int64_t height, int64_t width)
      : words_(height ? words_for(width) : 0), bits_(height * words_), columns_(words_) {}

  // Returns the box around the set pixels. Only the rows within it may be read afterwards.
  PixelBox pack(const MaskRows& rows) {
    if (words_ == 0) return {};
    return with_isa([&](auto isa) { return BitKernels<isa()>::pack(rows, bits_.data(), columns_.data()); });
  }

  const uint64_t* row(int64_t y) const { return bits_.data() + y * words_; }

 private:
  int64_t words_;
  Scratch<uint64_t> bits_, columns_;
};

}  // namespace mylib::cpu
