// Turns a box into the lists of taps that `RoiTaps` describes.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "common/roi.h"
#include "cpu/roi/simd/kernels.h"

namespace mylib::cpu {

// The map that a box is pooled from, and the bins that it is pooled to.
struct RoiFrame {
  roi::Options options;
  int64_t rows, columns, height, width;
  double scale;
  int64_t run_width;  // 0 unless the taps are for the planes kernels
  bool centred;       // boxes are (cx, cy, w, h, angle). Unless the method is kRotated, every angle is 0
};

// Upper left, upper right, lower left, lower right.
template <typename T, typename G>
std::array<T, 4> corner_weights(roi::Neighbours<G> y, roi::Neighbours<G> x, T share) {
  const T upper = T(1 - y.high_weight) * share, lower = T(y.high_weight) * share;
  const T left = T(1 - x.high_weight), right = T(x.high_weight);
  return {upper * left, upper * right, lower * left, lower * right};
}

// Goes through the bins of a rotated box. Calls `visit(y, x, share of the bin)` for each sample on the map, then
// `end_bin()`.
template <typename T, typename G, typename Visit, typename EndBin>
void for_each_rotated_sample(const roi::RotatedGrid<G> grid, const RoiFrame frame, Visit&& visit, EndBin&& end_bin) {
  const G samples = grid.rows.grid * grid.columns.grid;
  const T share = samples > 0 ? T(1 / samples) : T(0);
  const bool few_columns = grid.columns.grid <= 16;  // narrowing them to the map would cost more than it saves
  for (int64_t row = 0; row < frame.rows; ++row) {
    const roi::Span sample_rows = grid.rows_on_map(row, frame.height, frame.width);
    for (int64_t column = 0; column < frame.columns; ++column) {
      for (int64_t i = sample_rows.begin; i < sample_rows.end; ++i) {
        const G v = grid.rows.position(row, i);
        const roi::Span sample_columns = few_columns ? roi::Span{0, int64_t(grid.columns.grid)}
                                                     : grid.columns_on_map(column, v, frame.height, frame.width);
        for (int64_t j = sample_columns.begin; j < sample_columns.end; ++j) {
          const G u = grid.columns.position(column, j);
          roi::Neighbours<G> y, x;
          if (y.locate(grid.y(v, u), frame.height) && x.locate(grid.x(v, u), frame.width)) visit(y, x, share);
        }
      }
      end_bin();
    }
  }
}

// Holds the taps of a few boxes.
template <typename T>
class TapStore {
 public:
  // `box` is finite, and starts after the image index.
  template <typename G>
  void add(const G* box, const RoiFrame& frame) {
    if (firsts_.empty()) taps_.reserve(1024), list_starts_.reserve(256);
    firsts_.push_back({list_starts_.size() - 1, run_starts_.size() - 1});
    const G scale = G(frame.scale);
    if (frame.centred) {
      const auto grid = roi::RotatedGrid<G>::of(box, scale, frame.rows, frame.columns, frame.options);
      if (frame.options.method == roi::Method::kRotated) return add_rotated(grid, frame);
      for (int64_t bin = 0; bin < frame.rows; ++bin) add_samples(grid.rows, grid.centre_y, bin, frame.height);
      for (int64_t bin = 0; bin < frame.columns; ++bin) add_samples(grid.columns, grid.centre_x, bin, frame.width);
    } else {
      add_axis(box[1], box[3], scale, frame.rows, frame.height, frame.options);
      add_axis(box[0], box[2], scale, frame.columns, frame.width, frame.options);
    }
    if (frame.run_width) cover_columns_with_runs(frame);
  }

  // Valid once every box has been added.
  RoiTaps<T> taps_of(size_t added, int64_t box) {
    const auto [list, run_list] = firsts_[added];
    return {box, taps_.data(), list_starts_.data() + list, runs_.data(), run_starts_.data() + run_list};
  }

 private:
  void end_list() { list_starts_.push_back(taps_.size()); }

  template <typename G>
  void add_axis(G low, G high, G scale, int64_t bins, int64_t extent, const roi::Options& options) {
    if (options.method == roi::Method::kBilinear) {
      const auto axis = roi::SampleAxis<G>::between(low, high, scale, bins, options);
      for (int64_t bin = 0; bin < bins; ++bin) add_samples(axis, G(0), bin, extent);
      return;
    }
    const auto axis = roi::PixelAxis<G>::between(low, high, scale, bins, options);
    for (int64_t bin = 0; bin < bins; ++bin) {
      const auto [begin, end] = axis.pixels(bin, extent);
      for (int64_t pixel = begin; pixel < end; ++pixel) taps_.push_back({uint32_t(pixel), T(1) / T(end - begin)});
      end_list();
    }
  }

  // Goes from low pixels to high ones, so that a sample can only share pixels with the one before.
  template <typename G>
  void add_samples(const roi::SampleAxis<G>& axis, G origin, int64_t bin, int64_t extent) {
    const auto [begin, end] = axis.samples_near(bin, 0.5 * (extent - 1) - origin, 0.5 * (extent + 1));
    size_t count = taps_.size();
    const size_t first = count;
    const T share = end > begin ? T(1 / axis.grid) : T(0);
    const auto add_tap = [&](uint32_t pixel, T weight) {
      if (count == first || pixel > taps_[count - 1].index) {
        taps_.push_back({pixel, weight});
        ++count;
      } else {
        taps_[pixel == taps_[count - 1].index ? count - 1 : count - 2].weight += weight;
      }
    };
    for (int64_t i = 0; i < end - begin; ++i) {
      roi::Neighbours<G> pair;
      if (!pair.locate(axis.position(bin, axis.bin_size < 0 ? end - 1 - i : begin + i) + origin, extent)) continue;
      add_tap(pair.low, T(1 - pair.high_weight) * share);
      add_tap(pair.high, T(pair.high_weight) * share);
    }
    end_list();
  }

  void cover_columns_with_runs(const RoiFrame& frame) {
    const int64_t width = frame.run_width;
    const int64_t* starts = &list_starts_.back() - frame.columns;
    for (int64_t column = 0; column < frame.columns; ++column) {
      for (int64_t i = starts[column]; i < starts[column + 1]; ++i) {
        const int64_t x = taps_[i].index, first = run_starts_.back(), end = runs_.size();
        const auto holds = [&](int64_t run) { return run >= first && x >= runs_[run] && x < runs_[run] + width; };
        const int64_t run = holds(end - 1) ? end - 1 : holds(end - 2) ? end - 2 : end;
        if (run == end) runs_.push_back(int32_t(std::min(x, frame.width - width)));
        taps_[i].index = uint32_t((run - first) * width + x - runs_[run]);
      }
      if (frame.options.position_sensitive || column == frame.columns - 1) run_starts_.push_back(runs_.size());
    }
  }

  template <typename G>
  void add_rotated(const roi::RotatedGrid<G>& grid, const RoiFrame& frame) {
    // Where a pixel was last added, by the low bits of its row and column. A miss only costs a repeated tap.
    std::array<uint32_t, 256> recent{};
    const auto width = uint32_t(frame.width);
    std::vector<Tap<T>> merged(64);
    uint32_t count = 0;
    // Whether a pixel is new cannot be predicted, so this does not branch on it.
    const auto add_tap = [&](uint32_t y, uint32_t x, T weight) {
      const uint32_t pixel = y * width + x;
      merged[count] = {pixel, T(0)};
      uint32_t& seen = recent[y % 16 * 16 + x % 16];
      const uint32_t guess = std::min(seen, count);
      seen = merged[guess].index == pixel ? guess : count;
      merged[seen].weight += weight;
      count += seen == count;
    };
    const auto add_sample = [&](roi::Neighbours<G> y, roi::Neighbours<G> x, T share) {
      if (count + 4 > merged.size()) merged.resize(2 * merged.size());
      const std::array<T, 4> weights = corner_weights(y, x, share);
      add_tap(y.low, x.low, weights[0]);
      add_tap(y.low, x.high, weights[1]);
      add_tap(y.high, x.low, weights[2]);
      add_tap(y.high, x.high, weights[3]);
    };
    for_each_rotated_sample<T>(grid, frame, add_sample, [&] {
      taps_.insert(taps_.end(), merged.begin(), merged.begin() + std::exchange(count, 0));
      end_list();
    });
  }

  std::vector<std::array<size_t, 2>> firsts_;  // each box's first list of taps, and of runs
  std::vector<Tap<T>> taps_;
  std::vector<int32_t> runs_;
  std::vector<int64_t> list_starts_{0}, run_starts_{0};
};

}  // namespace mylib::cpu
