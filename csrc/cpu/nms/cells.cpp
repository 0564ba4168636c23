#include "cpu/nms/cells.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/base/radix_sort.h"
#include "cpu/base/scratch.h"

namespace mylib::cpu {
namespace {

// The mean side, unless many boxes are far smaller. The median over a few samples ignores outliers.
template <typename T, typename Side>
T typical_side(const Candidate<T>* candidates, int64_t count, Side side_of) {
  constexpr int kSamples = 5, kSampleSize = 12;
  T sides[kSamples];
  for (int sample = 0; sample < kSamples; ++sample) {
    T mean = 0, smallest = INFINITY;
    for (int i = 0; i < kSampleSize; ++i) {
      const Candidate<T>& candidate = candidates[(i * kSamples + sample) * count / (kSamples * kSampleSize)];
      if (!(candidate.area > 0)) continue;
      mean += side_of(candidate.box) / kSampleSize;
      smallest = lesser(smallest, side_of(candidate.box));
    }
    sides[sample] = lesser(mean, 8 * smallest);
  }
  std::nth_element(sides, sides + kSamples / 2, sides + kSamples);
  return sides[kSamples / 2];
}

// How many other boxes have their centre in a box's cell, on average. Counting the pairs of a sample that share a cell
// estimates that however the boxes are clustered.
template <typename T>
double cell_mates(const Candidate<T>* candidates, int64_t count, const CellSize<T>& cells) {
  const auto size = static_cast<int64_t>(4 * std::sqrt(count));
  const Scratch<Keyed<uint32_t>> sample(size);
  for (int64_t i = 0; i < size; ++i) {
    // Irregular steps, since regular ones could miss every pair of boxes that come in raster order.
    const uint64_t jitter = static_cast<uint32_t>(i * i * 0x9E3779B1u) * static_cast<uint64_t>(count / size) >> 32;
    const Box<T>& box = candidates[i * count / size + jitter].box;
    const uint32_t x = cell_at((box.x1 + box.x2) / 2 * cells.per_x), y = cell_at((box.y1 + box.y2) / 2 * cells.per_y);
    sample[i] = {x * 0x9E3779B1u + y * 0x85EBCA6Bu, 0};
  }
  sort_by_key(sample.data(), size);
  int64_t pairs = 0;
  for (int64_t i = 1, run = 0; i < size; ++i) pairs += run = sample[i].key == sample[i - 1].key ? run + 1 : 0;
  return 2.0 * pairs * count / size / size;
}

}  // namespace

template <typename T>
CellSize<T> choose_cell_size(const Candidate<T>* candidates, int64_t count, T side_ratio) {
  const auto per_unit = [&](auto side_of) {
    return 1 / greater(std::numeric_limits<T>::min(), side_ratio * typical_side(candidates, count, side_of));
  };
  CellSize<T> cells{per_unit([](auto& box) { return box.width(); }), per_unit([](auto& box) { return box.height(); }),
                    false};
  constexpr double kWantedMates = 4;
  for (int attempt = 0; attempt < 8; ++attempt) {
    const double mates = cell_mates(candidates, count, cells);
    if (mates > 0.6 * kWantedMates) break;
    const auto shrink = static_cast<T>(std::sqrt(std::max(mates, 0.25) / kWantedMates));
    cells = {cells.per_x * shrink, cells.per_y * shrink, true};
  }
  return cells;
}

template CellSize<float> choose_cell_size(const Candidate<float>*, int64_t, float);
template CellSize<double> choose_cell_size(const Candidate<double>*, int64_t, double);

}  // namespace mylib::cpu
