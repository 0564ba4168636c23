// Where the RoI operators read a feature map. G is the type of coordinates: double if the boxes or the features are
// float64, otherwise float. Expressions keep torchvision's order, so that both round alike at a pixel's edge.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/host_device.h"

namespace mylib::roi {

constexpr int64_t kMaxSamplingRatio = 1024;
constexpr int64_t kMaxOutputSide = 4096;
constexpr int64_t kMaxLevels = 16;
constexpr int64_t kMaxMapSide = 1 << 24;  // float32 cannot tell pixels apart beyond it

// roi_pool's argmax is `y * width + x` as a uint32, held in an int32 tensor. This stands for an empty bin.
constexpr uint32_t kNoPixel = 0xffffffff;

// What a bin of roi_pool holds when none of its pixels is greater, as when all are NaN.
constexpr float kLowestMaximum = -3.402823466e+38f;

enum class Method {
  kBilinear,  // the mean of bilinear samples
  kRotated,   // the same in a rotated box
  kMaximum,   // of whole pixels
  kAverage,   // of whole pixels
};

struct Options {
  Method method;
  bool position_sensitive = false;  // bin b of output channel c reads input channel c * bins + b
  int64_t sampling_ratio = -1;
  bool aligned = false;
};

struct Span {
  int64_t begin, end;
};

template <typename V>
MYLIB_HOST_DEVICE V clamped(V value, V low, V high) {
  return value > low ? (value < high ? value : high) : low;  // NaN gives `low`
}

template <typename G>
MYLIB_HOST_DEVICE bool is_batch_index(G index, int64_t batch) {
  return index >= 0 && double(index) < double(batch);
}

template <typename G>
MYLIB_HOST_DEVICE bool all_finite(const G* values, int count) {
  bool finite = true;
  for (int i = 0; i < count; ++i) finite &= values[i] - values[i] == 0;
  return finite;
}

// A coordinate on the map, held where sums of a few cannot overflow.
template <typename G>
MYLIB_HOST_DEVICE G scaled(G coordinate, G scale) {
  const G far = G(sizeof(G) == 4 ? 1e37 : 1e300);
  return clamped(coordinate * scale, -far, far);
}

// The bilinear samples along one axis of a box.
template <typename G>
struct SampleAxis {
  G start, bin_size;
  G grid;  // samples in each bin: a whole number, which may be 0 or beyond any integer type

  static MYLIB_HOST_DEVICE SampleAxis over(G start, G length, int64_t bins, int64_t sampling_ratio) {
    const G bin_size = length / G(bins);
    return {start, bin_size, sampling_ratio > 0 ? G(sampling_ratio) : bin_size > 0 ? std::ceil(bin_size) : G(0)};
  }

  static MYLIB_HOST_DEVICE SampleAxis between(G low, G high, G scale, int64_t bins, const Options& options) {
    const G offset = options.aligned ? G(0.5) : G(0);
    const G start = scaled(low, scale) - offset, length = (scaled(high, scale) - offset) - start;
    return over(start, options.aligned || length > 1 ? length : G(1), bins, options.sampling_ratio);
  }

  MYLIB_HOST_DEVICE G position(int64_t bin, int64_t sample) const {
    return start + G(bin) * bin_size + (G(sample) + G(0.5)) * bin_size / grid;
  }

  // Whether to visit all of a bin's samples, rather than work out which can lie on the map.
  MYLIB_HOST_DEVICE bool has_few_samples() const { return grid <= 16 || bin_size < grid / 2; }
  MYLIB_HOST_DEVICE Span all_samples() const { return {0, int64_t(grid)}; }

  // A superset of the bin's samples that lie within `radius` of `centre`, whose size does not grow with the box.
  MYLIB_HOST_DEVICE Span samples_near(int64_t bin, double centre, double radius) const {
    if (has_few_samples()) return all_samples();
    const double step = double(bin_size) / double(grid), limit = clamped(double(grid), 0.0, 4e18);
    const double first = std::floor((centre - radius - double(start + G(bin) * bin_size)) / step) - 2;
    const double count = std::ceil(2 * radius / step) + 5;
    const auto begin = int64_t(clamped(first, 0.0, limit)), end = int64_t(clamped(first + count, 0.0, limit));
    return {begin, double(end - begin) < count ? end : begin + int64_t(count)};
  }

  MYLIB_HOST_DEVICE Span samples_on_map(int64_t bin, int64_t extent) const {
    return samples_near(bin, 0.5 * double(extent - 1), 0.5 * double(extent + 1));
  }
};

// The two pixels around a sample along one axis. They coincide on the last pixel.
template <typename G>
struct Neighbours {
  int32_t low, high;
  G high_weight;  // the low one has the rest

  // False for a sample off the map, which reads no pixel.
  MYLIB_HOST_DEVICE bool locate(G position, int64_t extent) {
    if (!(position >= G(-1) && position <= G(extent))) return false;
    position = clamped(position, G(0), G(extent - 1));
    low = int32_t(position);
    high = low + (low < extent - 1);
    high_weight = position - G(low);
    return true;
  }
};

// The whole pixels in each bin along one axis, for roi_pool and ps_roi_pool.
template <typename G>
struct PixelAxis {
  double start;
  G bin_size;
  bool omits_last_pixel;

  // The average leaves out the box's last pixel, and the map's, as torchvision's ps_roi_pool does.
  static MYLIB_HOST_DEVICE PixelAxis between(G low, G high, G scale, int64_t bins, const Options& options) {
    const bool omits = options.method == Method::kAverage;
    const double start = std::round(scaled(low, scale));
    const double length = double(std::round(scaled(high, scale))) - start + (omits ? 0 : 1);
    return {start, G(length > 1 ? length : 1) / G(bins), omits};
  }

  MYLIB_HOST_DEVICE Span pixels(int64_t bin, int64_t extent) const {
    return on_map(std::floor(G(bin) * bin_size), std::ceil(G(bin + 1) * bin_size), extent);
  }

  // From whole offsets within the box. A lone bin is from 0 to `bin_size`.
  MYLIB_HOST_DEVICE Span on_map(G first, G end, int64_t extent) const {
    const double limit = double(extent - omits_last_pixel);
    return {int64_t(clamped(start + double(first), 0.0, limit)), int64_t(clamped(start + double(end), 0.0, limit))};
  }
};

// The samples of a box (cx, cy, w, h, degrees counter-clockwise). `rows` and `columns` run along the box's own axes,
// from its centre.
template <typename G>
struct RotatedGrid {
  SampleAxis<G> rows, columns;
  G centre_y, centre_x, sine, cosine;

  static MYLIB_HOST_DEVICE RotatedGrid of(const G* box, G scale, int64_t row_bins, int64_t column_bins,
                                          const Options& options) {
    const G offset = options.aligned ? G(0.5) : G(0);
    G width = scaled(box[2], scale), height = scaled(box[3], scale);
    if (!options.aligned) width = width > 1 ? width : G(1), height = height > 1 ? height : G(1);
    const double degrees = std::fabs(box[4]) < 360 ? double(box[4]) : std::fmod(double(box[4]), 360.0);
    const double radians = degrees * (3.14159265358979323846 / 180);
    double sine = std::sin(radians), cosine = std::cos(radians);
    if (degrees == 90 * std::trunc(degrees / 90)) sine = std::round(sine), cosine = std::round(cosine);
    return {SampleAxis<G>::over(-height / 2, height, row_bins, options.sampling_ratio),
            SampleAxis<G>::over(-width / 2, width, column_bins, options.sampling_ratio),
            scaled(box[1], scale) - offset,
            scaled(box[0], scale) - offset,
            G(sine),
            G(cosine)};
  }

  // `v` is a position along `rows`, `u` one along `columns`.
  MYLIB_HOST_DEVICE G y(G v, G u) const { return v * cosine - u * sine + centre_y; }
  MYLIB_HOST_DEVICE G x(G v, G u) const { return v * sine + u * cosine + centre_x; }

  // With `columns_on_map`, a superset of a bin's samples on the map, whose size is of the order of the map's.
  MYLIB_HOST_DEVICE Span rows_on_map(int64_t bin, int64_t height, int64_t width) const {
    if (rows.has_few_samples()) return rows.all_samples();
    const double centre = (0.5 * (height - 1) - centre_y) * cosine + (0.5 * (width - 1) - centre_x) * sine;
    return rows.samples_near(bin, centre, 0.5 * (height + 1) * std::fabs(cosine) + 0.5 * (width + 1) * std::fabs(sine));
  }

  MYLIB_HOST_DEVICE Span columns_on_map(int64_t bin, G v, int64_t height, int64_t width) const {
    if (columns.has_few_samples()) return columns.all_samples();  // before the divisions, which are slow on a GPU
    const bool height_binds = (height + 1) * std::fabs(cosine) < (width + 1) * std::fabs(sine);
    const double extent = height_binds ? height : width, slope = height_binds ? -sine : cosine;
    const double at_zero = height_binds ? y(v, 0) : x(v, 0);
    return columns.samples_near(bin, (0.5 * (extent - 1) - at_zero) / slope, 0.5 * (extent + 1) / std::fabs(slope));
  }
};

// Equation 1 of the Feature Pyramid Networks paper.
struct LevelRule {
  int64_t count = 1;
  double lowest = 0, highest = 0;  // the levels of the first and the last map
  double canonical_scale = 224, canonical_level = 4;

  // The map for a finite xyxy box, or -1 if there is none and the box pools to zeros. B is the boxes' own type, at
  // least float, and `octaves` is log2(sqrt(area) / canonical_scale).
  template <typename B>
  MYLIB_HOST_DEVICE int64_t map_at(B octaves) const {
    if (octaves != octaves) return -1;
    const double level = std::floor(B(canonical_level) + octaves + B(1e-6f));
    const auto index = int64_t(clamped(level, lowest, highest) - lowest);
    return index < count ? index : -1;
  }
};

}  // namespace mylib::roi
