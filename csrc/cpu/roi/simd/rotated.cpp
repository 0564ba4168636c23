// Samples a rotated box in place, one row of samples at a time.
//
// Along a row both coordinates are monotonic, so the samples on the map are one stretch, and a search finds its ends.
// The stretch is located with samples in the lanes. The corners are then read for a few channels at a time.
#include "cpu/roi/simd/rotated.h"

#include <algorithm>
#include <utility>

#include "cpu/base/simd/vec.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kBatch = 128;  // samples that are located at once

template <typename T>
struct alignas(64) Corners {
  int64_t offsets[4][kBatch];  // in a plane: upper left, upper right, lower left, lower right
  T weights[4][kBatch];

  // Written for the compiler to vectorise. It finds what `roi::Neighbours` does. `Offset` holds any within a plane.
  template <typename Offset, typename G>
  C10_NOINLINE void locate(const RotatedTask<G>& task, G v, const G* __restrict positions, int64_t count, T share) {
    const roi::RotatedGrid<G> grid = task.grid;
    const int32_t last_row = task.frame.height - 1, last_column = task.frame.width - 1;
    const Offset row_stride = task.row_stride, column_stride = task.column_stride;
    alignas(64) G ys[kBatch], xs[kBatch];
    for (int64_t i = 0; i < count; i += kLanes<G>) {
      using V = Vec<G>;
      const V u = V::loadu(positions + i);
      const auto inside = [](V position, int32_t last) { return lesser(V(G(last)), greater(V(0), position)); };
      inside(V(v * grid.cosine) - u * V(grid.sine) + V(grid.centre_y), last_row).store(ys + i);
      inside(V(v * grid.sine) + u * V(grid.cosine) + V(grid.centre_x), last_column).store(xs + i);
    }
#pragma omp simd
    for (int64_t i = 0; i < round_up(count, kLanes<G>); ++i) {
      const int32_t row = int32_t(ys[i]), column = int32_t(xs[i]);
      const G down = ys[i] - G(row), right = xs[i] - G(column);
      const Offset first = row * row_stride + column * column_stride;
      const Offset below = row_stride & -Offset(row < last_row), beside = column_stride & -Offset(column < last_column);
      offsets[0][i] = first, offsets[1][i] = first + beside;
      offsets[2][i] = first + below, offsets[3][i] = first + below + beside;
      const T upper = T(1 - down) * share, lower = T(down) * share;
      weights[0][i] = upper * T(1 - right), weights[1][i] = upper * T(right);
      weights[2][i] = lower * T(1 - right), weights[3][i] = lower * T(right);
    }
  }
};

// Lists the samples along the box's width that may lie on the map, and returns how many. A vector of zeros follows.
template <typename T, typename G>
int64_t list_positions(const RotatedTask<G>& task, RotatedScratch<T, G>& scratch) {
  const roi::RotatedGrid<G>& grid = task.grid;
  const double height = task.frame.height, width = task.frame.width;
  const double centre =
      (0.5 * (width - 1) - grid.centre_x) * grid.cosine - (0.5 * (height - 1) - grid.centre_y) * grid.sine;
  const double radius = 0.5 * (height + 1) * std::fabs(grid.sine) + 0.5 * (width + 1) * std::fabs(grid.cosine);
  auto& [positions, columns, values] = scratch;
  positions.clear(), columns.clear();
  for (int64_t column = 0; column < task.frame.columns; ++column) {
    const roi::Span near = grid.columns.samples_near(column, centre, radius);
    for (int64_t i = near.begin; i < near.end; ++i) {
      const G u = grid.columns.position(column, i);
      if (std::isfinite(u)) positions.push_back(u), columns.push_back(column);
    }
  }
  const int64_t count = positions.size();
  if (!std::is_sorted(positions.begin(), positions.end())) {  // the width is negative, or so vast that rounding shows
    std::vector<std::pair<G, int32_t>> pairs(count);
    for (int64_t i = 0; i < count; ++i) pairs[i] = {positions[i], columns[i]};
    std::sort(pairs.begin(), pairs.end());
    for (int64_t i = 0; i < count; ++i) std::tie(positions[i], columns[i]) = pairs[i];
  }
  positions.resize(count + kLanes<G>);
  return count;
}

// Narrows a stretch of positions to those whose monotonic `coordinate` is from `low` to `high`.
template <typename G, typename Coordinate>
void narrow(const G*& first, const G*& end, G low, G high, Coordinate coordinate) {
  if (first == end) return;
  const G from = coordinate(*first), to = coordinate(end[-1]);
  if (std::min(from, to) >= low && std::max(from, to) <= high) return;
  const bool rises = from <= to;
  first = std::partition_point(first, end, [&](G u) { return rises ? coordinate(u) < low : coordinate(u) > high; });
  end = std::partition_point(first, end, [&](G u) { return rises ? coordinate(u) <= high : coordinate(u) >= low; });
}

// Calls `visit(corners, columns, count)` on batches of the samples in one row of bins that reach the task's band.
template <typename T, typename G, typename Visit>
void for_each_batch(const RotatedTask<G>& task, const RotatedScratch<T, G>& scratch, int64_t positions, int64_t row,
                    Visit visit) {
  const roi::RotatedGrid<G>& grid = task.grid;
  const int64_t height = task.frame.height, width = task.frame.width;
  const G per_bin = grid.rows.grid * grid.columns.grid;
  const T share = per_bin > 0 ? T(1 / per_bin) : T(0);
  const bool small_plane = height * task.row_stride + width * task.column_stride <= INT32_MAX;
  const auto locate = small_plane ? &Corners<T>::template locate<int32_t, G> : &Corners<T>::template locate<int64_t, G>;
  const G least_y = task.band.begin > 1 ? task.band.begin - 1 : -1;  // samples above the map read two rows too
  Corners<T> corners;
  const roi::Span near = grid.rows_on_map(row, height, width);
  for (int64_t i = near.begin; i < near.end; ++i) {
    const G v = grid.rows.position(row, i);
    if (!std::isfinite(v)) continue;
    const G *first = scratch.positions.data(), *end = first + positions;
    narrow(first, end, least_y, G(task.band.end), [&](G u) { return grid.y(v, u); });
    narrow(first, end, G(-1), G(width), [&](G u) { return grid.x(v, u); });
    for (int64_t count; first < end; first += count) {
      count = std::min<int64_t>(kBatch, end - first);
      (corners.*locate)(task, v, first, count, share);
      visit(corners, &scratch.columns[first - scratch.positions.data()], count);
    }
  }
}

// Calls `body(count, first)` on groups of channels, with a constant count.
template <typename Body>
C10_ALWAYS_INLINE void for_channel_groups(int64_t channels, Body body) {
  int64_t first = 0;
  for (; first + 4 <= channels; first += 4) body(std::integral_constant<int, 4>(), first);
  if (first + 3 == channels) return body(std::integral_constant<int, 3>(), first);
  for (; first < channels; ++first) body(std::integral_constant<int, 1>(), first);
}

template <int kChannels, typename T, typename Stored>
C10_NOINLINE void gather(const Corners<T>& corners, const int32_t* columns, int64_t count, const Stored* image,
                         int64_t channel_stride, T* __restrict sums, int64_t channels) {
  for (int64_t i = 0; i < count; ++i) {
    T* sum = sums + columns[i] * channels;
#pragma GCC unroll 4
    for (int channel = 0; channel < kChannels; ++channel) {
      const Stored* plane = image + channel * channel_stride;
      const auto term = [&](int corner) { return corners.weights[corner][i] * T(plane[corners.offsets[corner][i]]); };
      sum[channel] += (term(0) + term(1)) + (term(2) + term(3));
    }
  }
}

// Adds only at the `owned` offsets of each plane.
template <int kChannels, typename T>
C10_NOINLINE void scatter(const Corners<T>& corners, const int32_t* columns, int64_t count, T* __restrict image,
                          int64_t channel_stride, const T* grads, int64_t channels, roi::Span owned) {
  for (int64_t i = 0; i < count; ++i) {
    const T* grad = grads + columns[i] * channels;
#pragma GCC unroll 2
    for (int left = 0; left < 4; left += 2) {
      if (corners.offsets[left][i] < owned.begin || corners.offsets[left][i] >= owned.end) continue;
#pragma GCC unroll 4
      for (int channel = 0; channel < kChannels; ++channel) {
        T* plane = image + channel * channel_stride;
        plane[corners.offsets[left][i]] += corners.weights[left][i] * grad[channel];
        plane[corners.offsets[left + 1][i]] += corners.weights[left + 1][i] * grad[channel];
      }
    }
  }
}

// Calls `visit(pooled value, its place in the scratch)` for one row of bins.
template <typename T, typename G, typename Visit>
void for_each_value(const RotatedTask<G>& task, int64_t row, T* values, Visit visit) {
  const int64_t channels = task.channels, columns = task.frame.columns;
  with_stored_type<T>(task.dtype, [&](auto stored) {
    for (int64_t channel = 0; channel < channels; ++channel) {
      auto* line = static_cast<decltype(stored)*>(task.pooled) + (channel * task.frame.rows + row) * columns;
      for (int64_t column = 0; column < columns; ++column) visit(line[column], values[column * channels + channel]);
    }
  });
}

}  // namespace

template <Isa isa, typename T, typename G>
void RotatedRoiKernels<isa, T, G>::pool(const RotatedTask<G>& task, RotatedScratch<T, G>& scratch) {
  const int64_t positions = list_positions(task, scratch), channels = task.channels, stride = task.channel_stride;
  for (int64_t row = task.bin_rows.begin; row < task.bin_rows.end; ++row) {
    scratch.values.assign(task.frame.columns * channels, T(0));
    T* sums = scratch.values.data();
    for_each_batch(task, scratch, positions, row,
                   [&](const Corners<T>& corners, const int32_t* columns, int64_t count) {
                     with_stored_type<T>(task.dtype, [&](auto stored) {
                       const auto* image = static_cast<const decltype(stored)*>(task.image);
                       for_channel_groups(channels, [&](auto n, int64_t first) {
                         gather<n()>(corners, columns, count, image + first * stride, stride, sums + first, channels);
                       });
                     });
                   });
    for_each_value(task, row, sums, [](auto& pooled, T sum) { pooled = sum; });
  }
}

template <Isa isa, typename T, typename G>
void RotatedRoiKernels<isa, T, G>::spread(const RotatedTask<G>& task, RotatedScratch<T, G>& scratch) {
  const int64_t positions = list_positions(task, scratch), channels = task.channels, stride = task.channel_stride;
  const roi::Span owned{task.band.begin * task.row_stride, task.band.end * task.row_stride};
  scratch.values.resize(task.frame.columns * channels);
  T *grads = scratch.values.data(), *image = static_cast<T*>(task.image);
  for (int64_t row = task.bin_rows.begin; row < task.bin_rows.end; ++row) {
    bool has_grads = false;  // most rows miss a narrow band
    for_each_batch(
        task, scratch, positions, row, [&](const Corners<T>& corners, const int32_t* columns, int64_t count) {
          if (!std::exchange(has_grads, true))
            for_each_value(task, row, grads, [](auto pooled, T& grad) { grad = pooled; });
          for_channel_groups(channels, [&](auto n, int64_t first) {
            scatter<n()>(corners, columns, count, image + first * stride, stride, grads + first, channels, owned);
          });
        });
  }
}

template struct RotatedRoiKernels<kIsa, float, float>;
template struct RotatedRoiKernels<kIsa, float, double>;
template struct RotatedRoiKernels<kIsa, double, double>;

}  // namespace mylib::cpu
