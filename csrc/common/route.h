// Which pixels of a map each pixel of a resized or pasted mask reads. Both axes are alike, and independent.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "common/host_device.h"

namespace mylib {

// Up to here float32 holds every pixel's number.
constexpr int64_t kMaxRouteSide = int64_t{1} << 24;

constexpr int kMaxTaps = 4;

// Values above this are too large to blend: weights that add up to a little over 1 would make them infinite.
template <typename T>
constexpr T kLargestTame = static_cast<T>((sizeof(T) == 4 ? FLT_MAX : DBL_MAX) * (1 - 1.0 / 512));
template <typename T>
constexpr T kTamedInfinity = kLargestTame<T> * static_cast<T>(1 + 1.0 / 1024);

// A map's value as it counts towards a mask or a label. Infinity becomes a number beyond all others, because a tap of
// weight 0 would turn it into NaN, which clears a mask and wins a label.
template <typename T>
MYLIB_HOST_DEVICE T tamed(T value) {
  const T size = std::fabs(value);
  const T limit = size == static_cast<T>(INFINITY) ? kTamedInfinity<T> : kLargestTame<T>;
  return size > kLargestTame<T> ? (value < 0 ? -limit : limit) : value;
}

// Pixels in ascending order, and their weights. One of weight 0 stays, since torch lets a NaN there through.
template <typename T>
struct Taps {
  int32_t count = 0;
  int32_t pixel[kMaxTaps] = {};
  T weight[kMaxTaps] = {};

  MYLIB_HOST_DEVICE void add(int32_t where, T share) {
    for (int i = 0; i < count; ++i) {
      if (pixel[i] != where) continue;
      weight[i] += share;
      return;
    }
    pixel[count] = where;
    weight[count++] = share;
  }

  // The same sum in at least `least` taps. It splits one, as a tap of weight 0 would turn infinity into NaN.
  MYLIB_HOST_DEVICE Taps padded(int32_t least) const {
    Taps result = *this;
    for (int32_t& n = result.count; n < least; ++n) {
      result.pixel[n] = result.pixel[n - 1];
      result.weight[n] = result.weight[n - 1] /= 2;
    }
    return result;
  }
};

// Linear interpolation in a line of `length` pixels, which go on for ever at both ends.
template <typename T, typename Position>
MYLIB_HOST_DEVICE Taps<T> taps_around(Position position, int32_t length) {
  const auto last = static_cast<Position>(length - 1);
  position = position > 0 ? (position < last ? position : last) : 0;
  const auto low = static_cast<int32_t>(position);
  const auto share = static_cast<T>(position - static_cast<Position>(low));
  Taps<T> taps;
  taps.add(low, 1 - share);
  taps.add(low + 1 < length ? low + 1 : low, share);
  return taps;
}

// One pixel of a resize. The position rounds as in torch's kernels.
template <typename T>
MYLIB_HOST_DEVICE Taps<T> resize_taps(int32_t pixel, int32_t from, int32_t to) {
  if (from == to) return {1, {pixel}, {1}};
  const T scale = static_cast<T>(from) / static_cast<T>(to);
  return taps_around<T>(std::fma(scale, static_cast<T>(pixel) + T(0.5), T(-0.5)), from);
}

// `source` pixels are resized to `via`, of which `length` from `start` on are resized to `size`.
struct RouteAxis {
  int32_t source, via, start, length, size;

  template <typename T>
  MYLIB_HOST_DEVICE Taps<T> taps(int32_t pixel) const {
    const Taps<T> second = resize_taps<T>(pixel, length, size);
    Taps<T> both;
    for (int i = 0; i < second.count; ++i) {
      const Taps<T> first = resize_taps<T>(start + second.pixel[i], source, via);
      for (int j = 0; j < first.count; ++j) both.add(first.pixel[j], second.weight[i] * first.weight[j]);
    }
    return both;
  }
};

// The pixels [first, end).
struct PixelSpan {
  int32_t first, end;

  MYLIB_HOST_DEVICE bool holds(int32_t pixel) const { return pixel >= first && pixel < end; }
};

// Those of `size` pixels with low <= pixel < high; none if either is NaN.
MYLIB_HOST_DEVICE PixelSpan pixels_between(double low, double high, int32_t size) {
  if (!(low < high && low < size && high > 0)) return {0, 0};
  return {low > 0 ? static_cast<int32_t>(std::ceil(low)) : 0,
          high < size ? static_cast<int32_t>(std::ceil(high)) : size};
}

// The part of a map that has to be computed.
struct Window {
  PixelSpan rows, columns;

  MYLIB_HOST_DEVICE int32_t height() const { return rows.end - rows.first; }
  MYLIB_HOST_DEVICE int32_t width() const { return columns.end - columns.first; }
  MYLIB_HOST_DEVICE bool empty() const { return height() <= 0 || width() <= 0; }
  MYLIB_HOST_DEVICE bool holds(int32_t y, int32_t x) const { return rows.holds(y) && columns.holds(x); }
};

// The pixels inside the box (x1, y1, x2, y2).
MYLIB_HOST_DEVICE Window window_inside(const double* box, int32_t height, int32_t width) {
  return {pixels_between(box[1], box[3], height), pixels_between(box[0], box[2], width)};
}

// The map's pixels that a span of the result reads, from the taps of a route's axis. The span is not empty.
template <typename T>
MYLIB_HOST_DEVICE PixelSpan source_of(const Taps<T>* taps, PixelSpan span) {
  const Taps<T>& last = taps[span.end - 1];
  return {taps[span.first].pixel[0], last.pixel[last.count - 1] + 1};
}

// A mask of `side` pixels, stretched over a box. Taps count a border of one zero on each side as pixels too.
class PasteAxis {
 public:
  PasteAxis() = default;

  // The mask's edges lie on the box's. It fades out over half of one of its own pixels beyond them.
  MYLIB_HOST_DEVICE static PasteAxis aligned(double low, double high, int32_t side) {
    const double cell = (high - low) / side;
    return {low,
            cell,
            0.5,
            (cell > 0 ? low : high) - std::fabs(cell) / 2 - 0.5,
            (cell > 0 ? high : low) + std::fabs(cell) / 2 - 0.5,
            side};
  }

  // torchvision's way: the box grows by `growth` to hold the border, and is truncated to whole pixels, the last of
  // which counts. Rounding decides where it is cut, so this much is computed in the boxes' type.
  template <typename Coordinate>
  MYLIB_HOST_DEVICE static PasteAxis snapped(Coordinate low, Coordinate high, double growth, int32_t side) {
    const Coordinate centre = (high + low) / 2, half = (high - low) / 2 * static_cast<Coordinate>(growth);
    const double first = std::trunc(centre - half), end = static_cast<double>(std::trunc(centre + half)) + 1;
    return {first, (end - first) / (side + 2), -0.5, first, end, side};
  }

  // The pixels that the mask reaches: none if the box has no extent, or no finite one.
  MYLIB_HOST_DEVICE PixelSpan span(int32_t size) const {
    return cell_ != 0 && std::isfinite(cell_) ? pixels_between(from_, to_, size) : PixelSpan{0, 0};
  }

  template <typename T>
  MYLIB_HOST_DEVICE Taps<T> taps(int32_t pixel) const {
    return taps_around<T>((pixel + 0.5 - origin_) / cell_ + shift_, side_ + 2);
  }

 private:
  MYLIB_HOST_DEVICE PasteAxis(double origin, double cell, double shift, double from, double to, int32_t side)
      : origin_(origin), cell_(cell), shift_(shift), from_(from), to_(to), side_(side) {}

  double origin_, cell_, shift_, from_, to_;
  int32_t side_;
};

struct PastedBox {
  PasteAxis rows, columns;
};

// How masks of one size are pasted.
struct Pasting {
  int32_t mask_height, mask_width;
  bool aligned, float64_boxes;

  MYLIB_HOST_DEVICE PastedBox into(const double* box) const {
    return {axis(box[1], box[3], mask_height), axis(box[0], box[2], mask_width)};
  }

  MYLIB_HOST_DEVICE PasteAxis axis(double low, double high, int32_t side) const {
    if (aligned) return PasteAxis::aligned(low, high, side);
    const double growth = (mask_width + 2.0) / mask_width;
    return float64_boxes ? PasteAxis::snapped(low, high, growth, side)
                         : PasteAxis::snapped(static_cast<float>(low), static_cast<float>(high), growth, side);
  }
};

}  // namespace mylib
