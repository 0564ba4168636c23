// Masks to run lengths and back. Runs go down the columns while masks are mostly stored by rows, and neither
// direction copies a mask into the other order.
//
// To encode, a row's bits are compared with those of the row above, which marks where 64 columns change at once. Only
// the marks are sorted into their columns. To decode, the ends of each run are marked in a clear mask, and each row is
// then combined with the one above. Both work only within the box around the set pixels. Threads share out the masks.
//
// Very thin masks are the exception: they are copied into the order of their columns, and painted pixel by pixel.
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "common/host_device.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/masks/bits.h"
#include "cpu/masks/rle_format.h"
#include "ops/masks/binary_checks.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kFewestPixelsForThreads = 1 << 16, kPixelsPerTask = 1 << 13;
constexpr int64_t kPixelsPerRun = 16;  // A run costs as much as drawing this many pixels.
constexpr int64_t kFewestRowsToCombine = 4, kFewestColumnsToCombine = 16;

class RunFinder {
 public:
  // With `transposed`, the rows that it is given are the masks' columns.
  RunFinder(int64_t height, int64_t width, bool transposed)
      : transposed_(transposed),
        plane_(height, width),
        // A column changes at most height + 1 times. Lists a power of two apart would compete for places in the cache.
        list_size_(width && !transposed ? (height + 1) | 8 : 0),
        lists_(list_size_ * std::min(width, kWordPixels)) {}

  const std::vector<int64_t>& lengths_of(const MaskRows& rows) {
    const PixelBox box = plane_.pack(rows);
    runs_.clear();
    if (transposed_) {
      for (int64_t y = box.top; y < box.bottom; ++y) append_changes_along(box, y, rows.width);
    } else {
      for (int64_t word = box.first_word(); word < box.end_word(); ++word) append_changes_down(box, word, rows.height);
    }
    const int64_t pixels = rows.height * rows.width;
    if (runs_.empty() || runs_.back() != pixels) runs_.push_back(pixels);
    std::adjacent_difference(runs_.begin(), runs_.end(), runs_.begin());
    return runs_;
  }

 private:
  // A run that ends one column and a run that starts the next are one: their changes cancel.
  void append_change(int64_t position) {
    if (!runs_.empty() && runs_.back() == position) return runs_.pop_back();
    runs_.push_back(position);
  }

  void append_changes_along(const PixelBox& box, int64_t y, int64_t width) {
    uint64_t inside = 0;  // whether the pixel before the word is set
    for (int64_t word = box.first_word(); word < box.end_word(); ++word) {
      const uint64_t bits = plane_.row(y)[word];
      uint64_t changed = bits ^ (bits << 1 | inside);
      if (changed) append_change(y * width + word * kWordPixels + __builtin_ctzll(changed));
      while (changed &= changed - 1) runs_.push_back(y * width + word * kWordPixels + __builtin_ctzll(changed));
      inside = bits >> (kWordPixels - 1);
    }
    if (inside) append_change(y * width + box.right);
  }

  // Appends the positions, counted by columns, at which the 64 columns of `word` change.
  void append_changes_down(const PixelBox& box, int64_t word, int64_t height) {
    const int64_t list_size = list_size_;
    int64_t sizes[kWordPixels] = {};
    uint64_t above = 0;
    const auto note_changes = [&](int64_t y, uint64_t bits) {
      for (uint64_t changed = bits ^ above; changed; changed &= changed - 1) {
        const int column = __builtin_ctzll(changed);
        lists_[column * list_size + sizes[column]++] = y;
      }
      above = bits;
    };
    for (int64_t y = box.top; y < box.bottom; ++y) note_changes(y, plane_.row(y)[word]);
    note_changes(box.bottom, 0);

    for (int64_t column = 0; column < kWordPixels; ++column) {
      if (sizes[column] == 0) continue;
      const int64_t origin = (word * kWordPixels + column) * height;
      const int64_t* rows = &lists_[column * list_size];
      append_change(origin + rows[0]);
      for (int64_t i = 1; i < sizes[column]; ++i) runs_.push_back(origin + rows[i]);
    }
  }

  bool transposed_;
  BitPlane plane_;
  int64_t list_size_;
  Scratch<int64_t> lists_;     // for each of 64 columns, the rows at which it changes
  std::vector<int64_t> runs_;  // first where they end, then their lengths
};

// A very thin mask would leave its words nearly empty, so its columns are joined into one row.
bool is_thin(const at::Tensor& masks) {
  constexpr int64_t kMostRows = 2, kMostColumns = 4;
  return masks.size(1) <= kMostRows || masks.size(2) <= kMostColumns;
}

// The masks as [N, 1, H * W], column after column. torch's copy is slow along so short a dimension.
at::Tensor columns_in_one_row(const at::Tensor& masks) {
  const int64_t count = masks.size(0), height = masks.size(1), width = masks.size(2);
  if (height <= 1 || width <= 1 || masks.mT().is_contiguous()) return in_one_row(masks, /*by_columns=*/true);
  const at::Tensor bytes = (masks.element_size() == 1 ? masks : masks.to(at::kBool)).contiguous();
  at::Tensor joined = empty_output({count, 1, height * width}, bytes.scalar_type());
  const auto* source = static_cast<const uint8_t*>(bytes.const_data_ptr());
  auto* target = static_cast<uint8_t*>(joined.mutable_data_ptr());
  const int64_t lines = std::min(height, width), length = std::max(height, width),
                per_task = ceil_div(kPixelsPerTask, height * width);
  const auto transpose = [=](int64_t task) {
    for (int64_t mask = task * per_task; mask < std::min((task + 1) * per_task, count); ++mask) {
      const uint8_t* from = source + mask * height * width;
      uint8_t* to = target + mask * height * width;
      for (int64_t line = 0; line < lines; ++line) {
        if (lines == width) {
          for (int64_t y = 0; y < length; ++y) to[line * length + y] = from[y * lines + line];
        } else {
          for (int64_t x = 0; x < length; ++x) to[x * lines + line] = from[line * length + x];
        }
      }
    }
  };
  parallel_tasks(ceil_div(count, per_task), transpose, masks.numel() >= kFewestPixelsForThreads);
  return joined;
}

template <typename Count>
std::tuple<at::Tensor, at::Tensor> encode(const at::Tensor& masks) {
  const bool transposed = is_thin(masks) || is_stored_by_columns(masks);
  const MaskStack stack(is_thin(masks) ? columns_in_one_row(masks) : transposed ? masks.mT() : masks);
  const int64_t count = stack.count(), per_task = kPixelsPerTask / (stack.height() * stack.width() + 1) + 1;
  at::Tensor spans = empty_output({count, 2}, at::kLong);
  int64_t* const bounds = spans.mutable_data_ptr<int64_t>();
  std::vector<std::vector<Count>> parts(ceil_div(count, per_task));
  const auto encode_masks = [&](TaskQueue& tasks) {
    RunFinder finder(stack.height(), stack.width(), transposed);
    for (int64_t task; tasks.next(task);) {
      std::vector<Count> part;
      for (int64_t mask = task * per_task; mask < std::min((task + 1) * per_task, count); ++mask) {
        const int64_t start = part.size();
        rle::append(finder.lengths_of(stack[mask]), part);
        bounds[2 * mask + 1] = part.size() - start;
      }
      parts[task] = std::move(part);
    }
  };
  parallel_workers(parts.size(), encode_masks, masks.numel() >= kFewestPixelsForThreads);

  int64_t total = 0;
  for (int64_t mask = 0; mask < count; ++mask) bounds[2 * mask] = total, total = bounds[2 * mask + 1] += total;
  at::Tensor counts = empty_output({total}, c10::CppTypeToScalarType<Count>::value);
  Count* next = counts.mutable_data_ptr<Count>();
  for (const auto& part : parts) next = std::copy(part.begin(), part.end(), next);
  return {counts, spans};
}

std::tuple<at::Tensor, at::Tensor> encode_rle(const at::Tensor& masks, bool compressed) {
  checks::check_binary_masks("encode_rle", "masks", masks);
  return compressed ? encode<uint8_t>(masks) : encode<int64_t>(masks);
}

template <typename Count>
void check_runs(const Count* begin, const Count* end, int64_t mask, int64_t height, int64_t width) {
  int64_t left = height * width;
  rle::for_each_run(begin, end, mask, [&](int64_t length) {
    TORCH_CHECK_VALUE(length >= 0, "decode_rle: the counts of mask ", mask, " must not be negative, got ", length);
    TORCH_CHECK_VALUE(length <= left, "decode_rle: the counts of mask ", mask, " must add up to ", height, " x ", width,
                      " = ", height * width, ", got at least ", uint64_t(height * width - left) + length);
    left -= length;
  });
  TORCH_CHECK_VALUE(left == 0, "decode_rle: the counts of mask ", mask, " must add up to ", height, " x ", width, " = ",
                    height * width, ", got ", height * width - left);
}

// The runs have been checked, and the mask has pixels.
template <typename Count>
void draw_runs(const Count* begin, const Count* end, int64_t height, int64_t width, uint8_t* mask) {
  std::fill_n(mask, height * width, 0);
  // Short rows or columns are painted at once, since combining the rows would cost more.
  const bool paints = width < kFewestColumnsToCombine || height < kFewestRowsToCombine;
  PixelBox marked{width, height, 0, 0};
  int64_t x = 0, y = 0;
  bool set = true;
  rle::for_each_run(begin, end, 0, [&](int64_t length) {
    set = !set;
    if (!set) {
      y += length;
      // Positions fit 32 bits, whose division is much the faster.
      if (y >= height) x += uint32_t(y) / uint32_t(height), y = uint32_t(y) % uint32_t(height);
      return;
    }
    while (length > 0) {
      const int64_t stop = std::min(y + length, height);
      if (paints) {
        for (int64_t row = y; row < stop; ++row) mask[row * width + x] = 1;
      } else {
        mask[y * width + x] ^= 1;
        if (stop < height) mask[stop * width + x] ^= 1;
        marked = {std::min(marked.left, x), std::min(marked.top, y), x + 1, std::max(marked.bottom, stop)};
      }
      length -= stop - y;
      x += stop == height;
      y = stop == height ? 0 : stop;
    }
  });
  if (paints) return;
  marked.bottom = std::min(marked.bottom + 1, height);  // to clear the marks below the last pixels
  with_isa([&](auto isa) { BitKernels<isa()>::fill_down(mask, width, marked); });
}

// For a mask of one row or one column, whose runs lie in the order of its memory.
template <typename Count>
void draw_line(const Count* begin, const Count* end, uint8_t* line, const uint8_t* end_of_room) {
  constexpr int64_t kStroke = 16;  // one store, whose excess the next runs overwrite
  bool set = true;
  rle::for_each_run(begin, end, 0, [&](int64_t length) {
    set = !set;
    if (length <= kStroke && end_of_room - line >= kStroke) {
      std::memset(line, set, kStroke);
    } else {
      std::memset(line, set, length);
    }
    line += length;
  });
}

template <typename Count>
at::Tensor decode(const at::Tensor& counts, const at::Tensor& spans, int64_t height, int64_t width) {
  const Count* all = counts.const_data_ptr<Count>();
  const auto bounds = spans.accessor<const int64_t, 2>();
  const int64_t count = spans.size(0);
  for (int64_t mask = 0; mask < count; ++mask) {
    const int64_t begin = bounds[mask][0], end = bounds[mask][1];
    TORCH_CHECK_VALUE(0 <= begin && begin <= end && end <= counts.numel(), "decode_rle: spans[", mask,
                      "] must be a range within the ", counts.numel(), " counts, got [", begin, ", ", end, "]");
    check_runs(all + begin, all + end, mask, height, width);
  }
  at::Tensor masks = empty_output({count, height, width}, at::kBool);
  if (masks.numel() == 0) return masks;
  auto* pixels = static_cast<uint8_t*>(masks.mutable_data_ptr());
  const int64_t area = height * width, work = area + kPixelsPerRun * counts.numel() / count;
  const int64_t per_task = ceil_div(kPixelsPerTask, work);
  const auto draw = [&](int64_t task) {
    const int64_t end_mask = std::min((task + 1) * per_task, count);
    for (int64_t mask = task * per_task; mask < end_mask; ++mask) {
      const Count *begin = all + bounds[mask][0], *end = all + bounds[mask][1];
      if (height == 1 || width == 1) {
        draw_line(begin, end, pixels + mask * area, pixels + end_mask * area);
      } else {
        draw_runs(begin, end, height, width, pixels + mask * area);
      }
    }
  };
  parallel_tasks(ceil_div(count, per_task), draw, count * work >= kFewestPixelsForThreads);
  return masks;
}

at::Tensor decode_rle(const at::Tensor& counts, const at::Tensor& spans, at::IntArrayRef size) {
  checks::check_decode_rle(counts, spans, std::vector<c10::SymInt>(size.begin(), size.end()));
  const auto decoder = counts.scalar_type() == at::kByte ? decode<uint8_t> : decode<int64_t>;
  return decoder(counts.contiguous(), spans, size[0], size[1]);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("_encode_rle", TORCH_FN(encode_rle));
  m.impl("_decode_rle", TORCH_FN(decode_rle));
}

}  // namespace mylib::cpu
