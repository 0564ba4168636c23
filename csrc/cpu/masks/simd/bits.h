// The hot loops of the operators on binary masks.
#pragma once

#include <cstdint>

#include "cpu/base/isa.h"

namespace mylib::cpu {

// Pixel x of a row is bit x % 64 of its word x / 64.
constexpr int64_t kWordPixels = 64;

constexpr int64_t words_for(int64_t pixels) {
  return (pixels + kWordPixels - 1) / kWordPixels;
}

// Rows of a mask where a tensor holds them. Within a row the pixels are adjacent.
struct MaskRows {
  const void* data;
  int64_t height, width;
  int64_t stride;      // from row to row, in pixels
  int64_t pixel_size;  // 1, 2, 4 or 8 bytes
  bool floating;       // the top bit is then a sign, and -0 is clear
};

// The pixels with left <= x < right and top <= y < bottom.
struct PixelBox {
  int64_t left = 0, top = 0, right = 0, bottom = 0;

  bool empty() const { return right <= left || bottom <= top; }
  int64_t height() const { return bottom - top; }
  int64_t first_word() const { return left / kWordPixels; }
  int64_t end_word() const { return words_for(right); }
};

// Set pixels from `start` up to `end`, counted by rows from a band's first pixel.
struct PixelRun {
  int32_t start, end, piece;
};

struct Component {
  int32_t label, area;
};

template <Isa>
struct BitKernels {
  // Returns the box around the set pixels, and writes the rows within it to their places in `bits`, each in
  // words_for(width) words. `columns` is scratch for one such row.
  static PixelBox pack(const MaskRows& rows, uint64_t* bits, uint64_t* columns);

  // The bits set in both `a` and `b`, over `strips` strips of `length` words that start a stride apart.
  static int64_t count_shared(const uint64_t* a, int64_t a_stride, const uint64_t* b, int64_t b_stride, int64_t length,
                              int64_t strips);

  // The same between `words` words of `mask` and of each of `count` others, which follow each other.
  static void count_shared_with_each(const uint64_t* mask, const uint64_t* others, int64_t words, int64_t count,
                                     int32_t* shared);

  // Within `box`, turns marks of where a column changes into the column's pixels.
  static void fill_down(uint8_t* mask, int64_t width, const PixelBox& box);

  // Writes a band of `labels` and `areas`: its piece's values for each of the `count` runs, and 0 between them.
  static void paint(const PixelRun* runs, int64_t count, const Component* pieces, int64_t pixels, int32_t* labels,
                    int32_t* areas);
};

}  // namespace mylib::cpu
