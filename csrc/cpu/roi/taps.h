// Turns a box into the lists of taps that `RoiTaps` describes.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "common/roi.h"
#include "cpu/roi/frame.h"
#include "cpu/roi/simd/kernels.h"

namespace mylib::cpu {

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
  // Keeps the taps in a `band` of the map's rows, and numbers them as if the band were the whole map. `run_width` is 0
  // unless the taps are for the planes kernels.
  template <typename G>
  void add(const G* box, const RoiFrame& frame, roi::Span band, int64_t run_width) {
    if (firsts_.empty()) taps_.reserve(1024), list_starts_.reserve(256);
    const size_t first_list = list_starts_.size() - 1;
    firsts_.push_back({first_list, run_starts_.size() - 1});
    const bool rotated = frame.options.method == roi::Method::kRotated;
    if (rotated) {
      add_rotated(roi::RotatedGrid<G>::of(box, G(frame.scale), frame.rows, frame.columns, frame.options), frame);
    } else if (frame.is_sampled()) {
      frame.for_each_sample_axis(box, [&](const auto& axis, G origin, int64_t bins, int64_t extent) {
        for (int64_t bin = 0; bin < bins; ++bin) add_samples(axis, origin, bin, extent);
      });
    } else {
      frame.for_each_pixel_axis(box, [&](const auto& axis, int64_t bins, int64_t extent) {
        for (int64_t bin = 0; bin < bins; ++bin) add_pixels(axis.pixels(bin, extent));
      });
    }
    if (band.end - band.begin < frame.height) {
      const int64_t per_row = rotated ? frame.width : 1, lists = rotated ? frame.rows * frame.columns : frame.rows;
      keep_only({band.begin * per_row, band.end * per_row}, first_list, first_list + lists);
    }
    if (run_width) cover_columns_with_runs(frame, run_width);
  }

  // Valid once every box has been added.
  RoiTaps<T> taps_of(size_t added, int64_t box) {
    const auto [list, run_list] = firsts_[added];
    return {box, taps_.data(), list_starts_.data() + list, runs_.data(), run_starts_.data() + run_list};
  }

 private:
  void end_list() { list_starts_.push_back(taps_.size()); }

  void add_pixels(roi::Span pixels) {
    const T share = T(1) / T(std::max<int64_t>(pixels.end - pixels.begin, 1));
    for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) taps_.push_back({uint32_t(pixel), share});
    end_list();
  }

  // Narrows the lists from `first` to `end`. Those after them only move up.
  void keep_only(roi::Span indices, size_t first, size_t end) {
    int64_t kept = list_starts_[first], next = kept;
    for (size_t list = first; list + 1 < list_starts_.size(); ++list) {
      for (; next < list_starts_[list + 1]; ++next) {
        const Tap<T> tap = taps_[next];
        taps_[kept] = {uint32_t(tap.index - (list < end ? indices.begin : 0)), tap.weight};
        kept += list >= end || (tap.index >= indices.begin && tap.index < indices.end);
      }
      list_starts_[list + 1] = kept;
    }
    taps_.resize(kept);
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

  void cover_columns_with_runs(const RoiFrame& frame, int64_t width) {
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
