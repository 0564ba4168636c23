// What is known of a box once it is located, and the pixels that its bins read.
#pragma once

#include <limits>

#include "cuda/base/launch.cuh"
#include "cuda/base/numeric.cuh"
#include "cuda/roi/launchers.h"

namespace mylib::cuda {

// A rectangle of pixels, without its bottom row and right column.
struct alignas(16) Window {
  int32_t top, bottom, left, right;

  __device__ bool holds(int32_t y, int32_t x) const { return y >= top && y < bottom && x >= left && x < right; }
  __device__ int64_t area() const { return int64_t{max(bottom - top, 0)} * max(right - left, 0); }
  __device__ Window within(const Window& other) const {
    return {max(top, other.top), min(bottom, other.bottom), max(left, other.left), min(right, other.right)};
  }
  __device__ bool meets(const Window& other) const { return within(other).area() > 0; }
};

constexpr int32_t kNoMap = -1;      // the box pools to zeros
constexpr int32_t kNotFinite = -2;  // the box pools to NaN

template <typename G>
__device__ G pooled_without_map(int32_t map) {
  return map == kNotFinite ? std::numeric_limits<G>::quiet_NaN() : 0;
}

template <typename G>
struct PixelGrid {
  roi::PixelAxis<G> rows, columns;
};

template <typename G>
struct Region {
  Window window;  // holds every pixel that the box reads
  int64_t image;
  int32_t map;
  union {
    roi::RotatedGrid<G> samples;  // an upright box is one at angle 0 about the origin, which changes no bit
    PixelGrid<G> pixels;
  };
};

template <typename G>
__device__ Region<G>& region_of(const Pooling& pooling, int64_t roi) {
  static_assert(sizeof(Region<G>) <= kRegionBytes);
  return static_cast<Region<G>*>(pooling.regions)[roi];
}

// An element's distance from the first one of its channel.
__device__ inline int64_t pixel_offset(const Map& map, int32_t y, int32_t x) {
  return y * map.row_stride + x * map.column_stride;
}

// Holds every pixel that the samples of the bins in `bins` read.
template <typename G>
__device__ Window footprint(const roi::RotatedGrid<G>& grid, const Window& bins, const Map& map) {
  const G half_v = grid.rows.bin_size * (G(bins.bottom - bins.top) / 2);
  const G half_u = grid.columns.bin_size * (G(bins.right - bins.left) / 2);
  const G v = grid.rows.start + G(bins.top) * grid.rows.bin_size + half_v;
  const G u = grid.columns.start + G(bins.left) * grid.columns.bin_size + half_u;
  // Far from the origin, rounding moves a sample by more than a pixel.
  const G magnitude =
      fabs(grid.rows.start) + fabs(grid.columns.start) + fabs(v) + fabs(u) + fabs(half_v) + fabs(half_u);
  const G slack = G(1e-5) * magnitude + G(1e-5) * (fabs(grid.centre_y) + fabs(grid.centre_x));
  const G reach_y = fabs(half_v * grid.cosine) + fabs(half_u * grid.sine) + slack;
  const G reach_x = fabs(half_v * grid.sine) + fabs(half_u * grid.cosine) + slack;
  const auto pixel = [](G position, int32_t extent) { return int32_t(roi::clamped(position, G(0), G(extent - 1))); };
  const G y = grid.y(v, u), x = grid.x(v, u);
  return {pixel(y - reach_y, map.height), min(pixel(y + reach_y, map.height) + 2, map.height),
          pixel(x - reach_x, map.width), min(pixel(x + reach_x, map.width) + 2, map.width)};
}

// Exactly the pixels of the bins in `bins`.
template <typename G>
__device__ Window footprint(const PixelGrid<G>& grid, const Window& bins, const Map& map) {
  return {int32_t(grid.rows.pixels(bins.top, map.height).begin),
          int32_t(grid.rows.pixels(bins.bottom - 1, map.height).end),
          int32_t(grid.columns.pixels(bins.left, map.width).begin),
          int32_t(grid.columns.pixels(bins.right - 1, map.width).end)};
}

__device__ inline Window one_bin(const Pooling& pooling, int bin) {
  const int row = bin / pooling.bin_columns, column = bin - row * pooling.bin_columns;
  return {row, row + 1, column, column + 1};
}

// A bilinear sample, by the first of its four pixels.
template <typename G>
struct alignas(16) Sample {
  int32_t y, x;  // y is negative for a sample that reads nothing
  G lower_weight, right_weight;

  // Calls visit(y, x, weight) four times.
  template <typename Visit>
  __device__ void for_each_tap(const Map& map, Visit&& visit) const {
    const int32_t below = min(y + 1, map.height - 1), beside = min(x + 1, map.width - 1);
    visit(y, x, (1 - lower_weight) * (1 - right_weight));
    visit(y, beside, (1 - lower_weight) * right_weight);
    visit(below, x, lower_weight * (1 - right_weight));
    visit(below, beside, lower_weight * right_weight);
  }
};

// What a bin's sum is multiplied by to give its mean.
template <typename G>
__device__ G share_of_a_sample(const roi::RotatedGrid<G>& grid) {
  return 1 / max(grid.rows.grid * grid.columns.grid, G(1));
}

// Walks the samples of a bin that may lie on the map, row by row. Several threads share a bin by starting apart.
template <typename G>
class SampleCursor {
 public:
  // Goes to sample number `first`.
  __device__ void start(const roi::RotatedGrid<G>& grid, const Map& map, const Window& bin, int first) {
    const roi::Span rows = grid.rows_on_map(bin.top, map.height, map.width);
    bin_row_ = bin.top;
    bin_column_ = bin.left;
    row_ = rows.begin - 1;
    rows_left_ = int32_t(rows.end - rows.begin);
    column_ = columns_left_ = 0;
    advance(grid, map, first);
  }

  __device__ void advance(const roi::RotatedGrid<G>& grid, const Map& map, int count) {
    column_ += count;
    columns_left_ -= count;
    while (columns_left_ <= 0 && rows_left_ > 0) {
      --rows_left_;
      v_ = grid.rows.position(bin_row_, ++row_);
      const roi::Span columns = grid.columns_on_map(bin_column_, v_, map.height, map.width);
      column_ = columns.begin - columns_left_;
      columns_left_ += int32_t(columns.end - columns.begin);
    }
  }

  __device__ bool has_sample() const { return columns_left_ > 0; }

  __device__ Sample<G> sample(const roi::RotatedGrid<G>& grid, const Map& map) const {
    if (!has_sample()) return {-1, 0, 0, 0};
    const G u = grid.columns.position(bin_column_, column_);
    roi::Neighbours<G> rows, columns;
    if (!rows.locate(grid.y(v_, u), map.height) || !columns.locate(grid.x(v_, u), map.width)) return {-1, 0, 0, 0};
    return {rows.low, columns.low, rows.high_weight, columns.high_weight};
  }

 private:
  int64_t row_, column_;
  int32_t bin_row_, bin_column_;
  int32_t rows_left_, columns_left_;  // bounded by the map's size
  G v_;
};

// Splits an argmax of roi_pool. False for an empty bin.
__device__ inline bool find_argmax(uint32_t argmax, const Map& map, int32_t& y, int32_t& x) {
  if (argmax == roi::kNoPixel) return false;
  assert(argmax < int64_t{map.height} * map.width && "roi_pool: argmax must hold pixels of the input, or -1");
  y = int32_t(argmax / uint32_t(map.width));
  x = int32_t(argmax % uint32_t(map.width));
  return true;
}

}  // namespace mylib::cuda
