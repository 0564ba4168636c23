// The bins of one small box, which are read value by value.
//
// Each class locates a box, and then pools one of its bins from N planes, or spreads a gradient over them. How many
// pixels a bin has cannot be predicted, so it pays to loop over them once for several planes.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/roi/job.h"
#include "cpu/roi/taps.h"

namespace mylib::cpu {

template <typename Element, size_t N>
using PlaneGroup = std::array<Element*, N>;

template <typename T, size_t N>
struct BinValues {
  std::array<T, N> values = {};
  std::array<uint32_t, N> argmax = {};
};

// The bilinear samples of a box that lie on its map.
template <typename T>
class Samples {
 public:
  explicit Samples(const RoiJob& job) : rows_(job.rows), starts_(job.rows + job.columns + 1) {}

  template <typename G>
  C10_ALWAYS_INLINE void locate(const G* box, const RoiFrame& frame, int64_t row_stride, int64_t column_stride) {
    int64_t count = 0, list = 0;
    G per_bin = 1;
    frame.for_each_sample_axis(
        box, [&](const auto& axis, G origin, int64_t bins, int64_t extent) C10_ALWAYS_INLINE_ATTRIBUTE {
          const int64_t stride = list == 0 ? row_stride : column_stride;
          per_bin *= axis.grid;
          for (int64_t bin = 0; bin < bins; ++bin) {
            const auto [begin, end] = axis.samples_near(bin, 0.5 * (extent - 1) - origin, 0.5 * (extent + 1));
            if (C10_UNLIKELY(count + end - begin > int64_t(pairs_.size()))) pairs_.resize(2 * (count + end - begin));
            for (int64_t i = begin; i < end; ++i) {
              roi::Neighbours<G> pair;
              if (!pair.locate(axis.position(bin, i) + origin, extent)) continue;
              pairs_[count++] = {pair.low * stride, pair.high * stride, T(1 - pair.high_weight), T(pair.high_weight)};
            }
            starts_[++list] = count;
          }
        });
    share_ = per_bin > 0 ? T(1 / per_bin) : T(0);
  }

  template <typename Stored, size_t N>
  C10_ALWAYS_INLINE BinValues<T, N> pool(PlaneGroup<Stored, N> planes, int64_t row, int64_t column, bool) const {
    BinValues<T, N> bin;
    for_each_sample(row, column, [&](const Pair& y, const Pair& x) {
      const auto across = [&](const Stored* line) {
        return x.low_weight * T(line[x.low]) + x.high_weight * T(line[x.high]);
      };
      for (size_t i = 0; i < N; ++i) {
        bin.values[i] +=
            y.low_weight * share_ * across(planes[i] + y.low) + y.high_weight * share_ * across(planes[i] + y.high);
      }
    });
    return bin;
  }

  void spread(T grad, T* plane, int64_t row, int64_t column) const {
    for_each_sample(row, column, [&](const Pair& y, const Pair& x) {
      const auto across = [&](T* line, T value) {
        line[x.low] += x.low_weight * value, line[x.high] += x.high_weight * value;
      };
      across(plane + y.low, y.low_weight * share_ * grad);
      across(plane + y.high, y.high_weight * share_ * grad);
    });
  }

 private:
  struct Pair {
    int64_t low, high;  // offsets in a plane
    T low_weight, high_weight;
  };

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each_sample(int64_t row, int64_t column, Visit visit) const {
    for (int64_t y = starts_[row]; y < starts_[row + 1]; ++y) {
      for (int64_t x = starts_[rows_ + column]; x < starts_[rows_ + column + 1]; ++x) visit(pairs_[y], pairs_[x]);
    }
  }

  int64_t rows_;
  std::vector<int64_t> starts_;  // of each row of bins, and then of each column
  std::vector<Pair> pairs_;
  T share_ = 0;
};

// The same sums for a box of so few samples that listing them would cost more than it saves.
template <typename T>
class UnlistedSamples {
 public:
  explicit UnlistedSamples(const RoiJob&) {}

  template <typename G>
  C10_ALWAYS_INLINE void locate(const G* box, const RoiFrame& frame, int64_t row_stride, int64_t column_stride) {
    y_ = {roi::SampleAxis<T>::between(box[1], box[3], T(frame.scale), frame.rows, frame.options), frame.height,
          row_stride};
    x_ = {roi::SampleAxis<T>::between(box[0], box[2], T(frame.scale), frame.columns, frame.options), frame.width,
          column_stride};
    ratio_ = frame.options.sampling_ratio;
  }

  template <size_t N>
  C10_ALWAYS_INLINE BinValues<T, N> pool(PlaneGroup<const T, N> planes, int64_t row, int64_t column, bool) const {
    const T share = 1 / T(ratio_ * ratio_);
    BinValues<T, N> bin;
    for (int64_t i = 0; i < ratio_; ++i) {
      for (int64_t j = 0; j < ratio_; ++j) {
        roi::Neighbours<T> y, x;
        if (!y.locate(y_.samples.position(row, i), y_.extent) || !x.locate(x_.samples.position(column, j), x_.extent))
          continue;
        const auto across = [&](const T* line) {
          return (1 - x.high_weight) * line[x.low * x_.stride] + x.high_weight * line[x.high * x_.stride];
        };
        for (size_t k = 0; k < N; ++k) {
          bin.values[k] += (1 - y.high_weight) * share * across(planes[k] + y.low * y_.stride) +
                           y.high_weight * share * across(planes[k] + y.high * y_.stride);
        }
      }
    }
    return bin;
  }

 private:
  struct Axis {
    roi::SampleAxis<T> samples;
    int64_t extent, stride;
  };
  Axis y_{}, x_{};
  int64_t ratio_ = 0;
};

// The whole pixels in each bin of a box.
template <typename T>
class WholePixels {
 public:
  explicit WholePixels(const RoiJob& job)
      : rows_(job.rows), averages_(job.options.method == roi::Method::kAverage), spans_(job.rows + job.columns) {}

  template <typename G>
  C10_ALWAYS_INLINE void locate(const G* box, const RoiFrame& frame, int64_t row_stride, int64_t column_stride) {
    roi::Span* next = spans_.data();
    frame.for_each_pixel_axis(box, [&](const auto& axis, int64_t bins, int64_t extent) C10_ALWAYS_INLINE_ATTRIBUTE {
      if (bins == 1) return void(*next++ = axis.on_map(0, axis.bin_size, extent));  // It needs no rounding.
      for (int64_t bin = 0; bin < bins; ++bin) *next++ = axis.pixels(bin, extent);
    });
    row_stride_ = row_stride, column_stride_ = column_stride, width_ = frame.width;
  }

  template <typename Stored, size_t N>
  C10_ALWAYS_INLINE BinValues<T, N> pool(PlaneGroup<Stored, N> planes, int64_t row, int64_t column,
                                         bool with_argmax) const {
    BinValues<T, N> bin;
    const auto for_each_value = [&](auto visit) {
      for_each_pixel(row, column, [&](int64_t offset, int64_t pixel) {
#pragma GCC unroll 4
        for (size_t i = 0; i < N; ++i) visit(i, T(planes[i][offset]), uint32_t(pixel));
      });
    };
    if (averages_) {
      const T share = share_of(row, column);
      for_each_value([&](size_t i, T value, uint32_t) { bin.values[i] += share * value; });
      return bin;
    }
    bin.values.fill(area_of(row, column) > 0 ? T(roi::kLowestMaximum) : T(0));
    if (!with_argmax) {
      for_each_value([&](size_t i, T value, uint32_t) { bin.values[i] = std::max(bin.values[i], value); });
      return bin;
    }
    bin.argmax.fill(roi::kNoPixel);
    for_each_value([&](size_t i, T value, uint32_t pixel) {
      bin.argmax[i] ^= (bin.argmax[i] ^ pixel) & -uint32_t(value > bin.values[i]);  // a branch would be mispredicted
      bin.values[i] = std::max(bin.values[i], value);
    });
    return bin;
  }

  // Of the average; the maximum's gradient follows its argmax.
  void spread(T grad, T* plane, int64_t row, int64_t column) const {
    const T share = grad * share_of(row, column);
    for_each_pixel(row, column, [&](int64_t offset, int64_t) { plane[offset] += share; });
  }

 private:
  int64_t area_of(int64_t row, int64_t column) const {
    const roi::Span ys = spans_[row], xs = spans_[rows_ + column];
    return (ys.end - ys.begin) * (xs.end - xs.begin);
  }

  T share_of(int64_t row, int64_t column) const { return T(1) / T(std::max<int64_t>(area_of(row, column), 1)); }

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each_pixel(int64_t row, int64_t column, Visit visit) const {
    const roi::Span ys = spans_[row], xs = spans_[rows_ + column];
    for (int64_t y = ys.begin; y < ys.end; ++y) {
      for (int64_t x = xs.begin; x < xs.end; ++x) visit(y * row_stride_ + x * column_stride_, y * width_ + x);
    }
  }

  int64_t rows_, row_stride_ = 0, column_stride_ = 0, width_ = 0;
  bool averages_;
  std::vector<roi::Span> spans_;  // of each row of bins, and then of each column
};

// The samples of a rotated box that lie on its map.
template <typename T>
class RotatedSamples {
 public:
  explicit RotatedSamples(const RoiJob& job) : columns_(job.columns), starts_(job.bins() + 1) {}

  template <typename G>
  C10_ALWAYS_INLINE void locate(const G* box, const RoiFrame& frame, int64_t row_stride, int64_t column_stride) {
    corners_.clear();
    int64_t* next = starts_.data();
    const auto add = [&](roi::Neighbours<G> y, roi::Neighbours<G> x, T share) {
      const int64_t upper = y.low * row_stride, lower = y.high * row_stride;
      const int64_t left = x.low * column_stride, right = x.high * column_stride;
      corners_.push_back({{upper + left, upper + right, lower + left, lower + right}, corner_weights(y, x, share)});
    };
    const auto grid = roi::RotatedGrid<G>::of(box, G(frame.scale), frame.rows, frame.columns, frame.options);
    for_each_rotated_sample<T>(grid, frame, add, [&] { *++next = corners_.size(); });
  }

  template <typename Stored, size_t N>
  C10_ALWAYS_INLINE BinValues<T, N> pool(PlaneGroup<Stored, N> planes, int64_t row, int64_t column, bool) const {
    BinValues<T, N> bin;
    for (const Corners& corners : samples_of(row, column)) {
      for (size_t i = 0; i < N; ++i) {
        const auto term = [&](int k) { return corners.weights[k] * T(planes[i][corners.offsets[k]]); };
        bin.values[i] += (term(0) + term(1)) + (term(2) + term(3));
      }
    }
    return bin;
  }

  void spread(T grad, T* plane, int64_t row, int64_t column) const {
    for (const Corners& corners : samples_of(row, column)) {
      for (int k = 0; k < 4; ++k) plane[corners.offsets[k]] += corners.weights[k] * grad;
    }
  }

 private:
  struct Corners {
    std::array<int64_t, 4> offsets;
    std::array<T, 4> weights;
  };

  Items<Corners> samples_of(int64_t row, int64_t column) const {
    const int64_t* start = &starts_[row * columns_ + column];
    return {corners_.data() + start[0], corners_.data() + start[1]};
  }

  int64_t columns_;
  std::vector<int64_t> starts_;  // of each bin
  std::vector<Corners> corners_;
};

}  // namespace mylib::cpu
