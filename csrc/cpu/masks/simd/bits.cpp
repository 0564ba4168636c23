// Reading a mask is nearly all that the operators on binary masks cost, so each reads it once, into one bit a pixel,
// and does the rest on words of 64 pixels. Most rows of an object's mask are clear. After a clear row the next is
// only tested, which is cheaper than packing it.
//
// Memory sets the pace, so the AVX-512 build packs with the AVX2 instructions.
#include "cpu/masks/simd/bits.h"

#include <algorithm>
#include <cstring>

#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/vec.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kLineBytes = 64;
// The hardware's own prefetcher stops at the end of each page.
constexpr int64_t kBytesAhead = 2048;

#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
using Block = __m256i;

C10_ALWAYS_INLINE bool any_bit(Block block) {
  return !_mm256_testz_si256(block, block);
}

// Bit i tells whether byte i is not zero.
C10_ALWAYS_INLINE uint64_t set_bytes(Block block) {
  return ~static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(block, _mm256_setzero_si256())));
}
#else
using Block = uint64_t;

C10_ALWAYS_INLINE bool any_bit(Block block) {
  return block != 0;
}

// The sum carries any low bit of a byte into its top bit, and the product gathers the eight top bits.
C10_ALWAYS_INLINE uint64_t set_bytes(Block block) {
  constexpr uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f, kGather = 0x0002040810204081;
  return ((((block & kLowBits) + kLowBits) | block) & ~kLowBits) * kGather >> 56;
}
#endif

constexpr int64_t kBlockBytes = sizeof(Block);

C10_ALWAYS_INLINE Block load_block(const uint8_t* bytes) {
  Block block;
  std::memcpy(&block, bytes, sizeof(block));
  return block;
}

// `size` is at least a line.
C10_ALWAYS_INLINE bool all_zero(const uint8_t* bytes, int64_t size) {
  Block merged{};
  const auto merge_line = [&](const uint8_t* line) {
    prefetch(line, kBytesAhead, 1);
    Block blocks = load_block(line);
    for (int64_t i = kBlockBytes; i < kLineBytes; i += kBlockBytes) blocks |= load_block(line + i);
    merged |= blocks;
  };
  for (int64_t i = 0; i < size - kLineBytes; i += kLineBytes) merge_line(bytes + i);
  merge_line(bytes + size - kLineBytes);
  return !any_bit(merged);
}

// `value_bits` are those that make a pixel set.
template <typename Pixel>
C10_ALWAYS_INLINE uint64_t word_of(const Pixel* pixels, Pixel value_bits) {
  if constexpr (sizeof(Pixel) == 1) {
    uint64_t word = 0;
    for (int64_t i = 0; i < kWordPixels; i += kBlockBytes) word |= set_bytes(load_block(pixels + i)) << i;
    return word;
  } else {
    uint8_t bytes[kWordPixels];
    for (int64_t i = 0; i < kWordPixels; ++i) bytes[i] = (pixels[i] & value_bits) != 0;
    return word_of<uint8_t>(bytes, 0xff);
  }
}

template <typename Pixel>
PixelBox pack_pixels(const MaskRows rows, uint64_t* bits, uint64_t* columns) {
  const auto value_bits = static_cast<Pixel>(static_cast<Pixel>(-1) >> rows.floating);
  const int64_t words = words_for(rows.width), whole_words = rows.width / kWordPixels, rest = rows.width % kWordPixels;
  const int64_t row_bytes = rows.width * sizeof(Pixel);
  const auto* first_row = static_cast<const Pixel*>(rows.data);
  const Pixel* last_row = first_row + (rows.height - 1) * rows.stride;
  columns[0] = 0;  // A narrow mask is spared the call to memset.
  std::fill_n(columns + 1, words - 1, 0);

  PixelBox box;
  for (int64_t y = 0; y < rows.height; ++y) {
    const Pixel* row = first_row + y * rows.stride;
    const bool follows_set_row = y > 0 && box.bottom == y;
    if (!follows_set_row && row_bytes >= kLineBytes && all_zero(reinterpret_cast<const uint8_t*>(row), row_bytes)) {
      continue;
    }
    uint64_t any = 0;
    const auto put = [&, packed = bits + y * words](int64_t index, uint64_t word) {
      packed[index] = word;
      columns[index] |= word;
      any |= word;
    };
    for (int64_t i = 0; i < whole_words; ++i) {
      prefetch(row + i * kWordPixels, kBytesAhead / sizeof(Pixel), kWordPixels);
      put(i, word_of(row + i * kWordPixels, value_bits));
    }
    if (rest) {
      const Pixel* pixels = row + whole_words * kWordPixels;
      uint64_t word = 0;
      if (last_row - row + rest >= kWordPixels) {  // a whole word can be read without leaving the mask's memory
        word = word_of(pixels, value_bits) & ((uint64_t{1} << rest) - 1);
      } else if (rest <= kWordPixels / 4) {
        for (int64_t i = 0; i < rest; ++i) word |= uint64_t{(pixels[i] & value_bits) != 0} << i;
      } else {
        Pixel padded[kWordPixels] = {};
        std::memcpy(padded, pixels, rest * sizeof(Pixel));
        word = word_of(padded, value_bits);
      }
      put(whole_words, word);
    }
    if (!any) continue;
    if (box.bottom == 0) {
      box.top = y;
    } else if (!follows_set_row) {
      std::fill(bits + box.bottom * words, bits + y * words, 0);
    }
    box.bottom = y + 1;
  }
  if (box.bottom == 0) return box;

  int64_t first = 0, last = words - 1;
  while (!columns[first]) ++first;
  while (!columns[last]) --last;
  box.left = first * kWordPixels + __builtin_ctzll(columns[first]);
  box.right = (last + 1) * kWordPixels - __builtin_clzll(columns[last]);
  return box;
}

}  // namespace

template <Isa isa>
PixelBox BitKernels<isa>::pack(const MaskRows& rows, uint64_t* bits, uint64_t* columns) {
  if (rows.pixel_size == 1) return pack_pixels<uint8_t>(rows, bits, columns);
  if (rows.pixel_size == 2) return pack_pixels<uint16_t>(rows, bits, columns);
  return rows.pixel_size == 4 ? pack_pixels<uint32_t>(rows, bits, columns) : pack_pixels<uint64_t>(rows, bits, columns);
}

template <Isa isa>
int64_t BitKernels<isa>::count_shared(const uint64_t* a, int64_t a_stride, const uint64_t* b, int64_t b_stride,
                                      int64_t length, int64_t strips) {
  int64_t count = 0;
  for (int64_t strip = 0; strip < strips; ++strip) {
    const uint64_t *first = a + strip * a_stride, *second = b + strip * b_stride;
    const auto shared = [&](int64_t i) -> int64_t { return __builtin_popcountll(first[i] & second[i]); };
    int64_t i = 0;
    for (; i + 4 <= length; i += 4) count += (shared(i) + shared(i + 1)) + (shared(i + 2) + shared(i + 3));
    for (; i < length; ++i) count += shared(i);
  }
  return count;
}

template <Isa isa>
void BitKernels<isa>::count_shared_with_each(const uint64_t* mask, const uint64_t* others, int64_t words, int64_t count,
                                             int32_t* __restrict shared) {
  std::fill_n(shared, count, 0);
  for (int64_t word = 0; word < words; ++word) {
    for (int64_t i = 0; i < count; ++i) shared[i] += __builtin_popcountll(mask[word] & others[i * words + word]);
  }
}

template <Isa isa>
void BitKernels<isa>::fill_down(uint8_t* mask, int64_t width, const PixelBox& box) {
  const int64_t left = box.left, right = box.right;
  for (int64_t y = box.top + 1; y < box.bottom; ++y) {
    uint8_t* __restrict row = mask + y * width;
    const uint8_t* __restrict above = mask + (y - 1) * width;
    for (int64_t x = left; x < right; ++x) row[x] ^= above[x];
  }
}

// Gaps and runs are written in order, each in whole vectors: what spills over is overwritten by the next.
template <Isa isa>
void BitKernels<isa>::paint(const PixelRun* runs, int64_t count, const Component* pieces, int64_t pixels,
                            int32_t* labels, int32_t* areas) {
  constexpr int64_t kStep = kLanes<int32_t>;
  int64_t done = 0;
  const auto fill_up_to = [&](int64_t stop, Component value) {
    const Vec<int32_t> label_lanes(value.label), area_lanes(value.area);
    int64_t i = done;
    for (const int64_t limit = std::min(stop, pixels - kStep + 1); i < limit; i += kStep) {
      label_lanes.store(labels + i);
      area_lanes.store(areas + i);
    }
    for (; i < stop; ++i) labels[i] = value.label, areas[i] = value.area;
    done = stop;
  };
  for (const PixelRun* run = runs; run != runs + count; ++run) {
    fill_up_to(run->start, {});
    fill_up_to(run->end, pieces[run->piece]);
  }
  fill_up_to(pixels, {});
}

template struct BitKernels<kIsa>;

}  // namespace mylib::cpu
