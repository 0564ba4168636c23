// Where a box lies on its map, and about how much of it the box reads.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/roi.h"

namespace mylib::cpu {

inline bool overlap(roi::Span a, roi::Span b) {
  return a.begin < b.end && b.begin < a.end;
}

// The map that a box is pooled from, and the bins that it is pooled to. A `box` is finite, and starts after the image
// index.
struct RoiFrame {
  roi::Options options;
  int64_t rows, columns, height, width;
  double scale;
  bool centred;  // boxes are (cx, cy, w, h, angle). Unless the method is kRotated, every angle is 0

  bool is_sampled() const {
    return options.method == roi::Method::kBilinear || options.method == roi::Method::kRotated;
  }
  bool has_fixed_samples() const { return is_sampled() && options.sampling_ratio > 0; }

  // Samples, or whole pixels, along each side of a box: an estimate, for planning.
  struct Reads {
    double down, across;

    double total() const { return down * across; }
  };

  template <typename G>
  Reads reads_of(const G* box) const {
    if (has_fixed_samples()) return {double(rows * options.sampling_ratio), double(columns * options.sampling_ratio)};
    const bool turned = options.method == roi::Method::kRotated;
    const auto along = [&](int axis, int64_t bins, int64_t extent) {
      const double length = (double(box[axis + 2]) - (centred ? 0 : box[axis])) * scale;
      return std::min(std::max(0.0, length), double(turned ? height + width : extent)) + bins;
    };
    return {along(1, rows, height), along(0, columns, width)};
  }

  // Holds every row of the map that the box reads.
  template <typename G>
  roi::Span rows_near(const G* box) const {
    constexpr double kSpareRows = 3, kRoundingError = 1e-5;
    const auto on_map = [&](int index) { return double(roi::scaled(box[index], G(scale))); };
    const double reach = centred ? (std::fabs(on_map(2)) + std::fabs(on_map(3))) / 2 : 0;
    const double from = on_map(1) - reach, to = centred ? on_map(1) + reach : on_map(3);
    const double margin = kSpareRows + kRoundingError * (std::fabs(from) + std::fabs(to));
    const auto row_at = [&](double y) { return int64_t(roi::clamped(y, 0.0, double(height - 1))); };
    return {row_at(std::min(from, to) - margin), row_at(std::max(from, to) + margin) + 1};
  }

  // Calls `visit(samples, origin, bins, extent)` for the rows and then the columns of a box that is not turned.
  template <typename G, typename Visit>
  void for_each_sample_axis(const G* box, Visit&& visit) const {
    if (centred) {
      const auto grid = roi::RotatedGrid<G>::of(box, G(scale), rows, columns, options);
      visit(grid.rows, grid.centre_y, rows, height);
      visit(grid.columns, grid.centre_x, columns, width);
    } else {
      visit(roi::SampleAxis<G>::between(box[1], box[3], G(scale), rows, options), G(0), rows, height);
      visit(roi::SampleAxis<G>::between(box[0], box[2], G(scale), columns, options), G(0), columns, width);
    }
  }

  // Calls `visit(pixels, bins, extent)` likewise.
  template <typename G, typename Visit>
  void for_each_pixel_axis(const G* box, Visit&& visit) const {
    visit(roi::PixelAxis<G>::between(box[1], box[3], G(scale), rows, options), rows, height);
    visit(roi::PixelAxis<G>::between(box[0], box[2], G(scale), columns, options), columns, width);
  }
};

}  // namespace mylib::cpu
