// Bilinear samples at points, with the points in the lanes.
//
// A chunk of points is located once for all the channels of a task. Nearly all have their four corners on the map, so
// one offset says where they are, and each two adjacent corners move as one word. The few points at or beyond the edge
// go through that loop harmlessly at offset 0, and are put right one by one. On a small map most points are
// at the edge, so there each corner gets an offset of its own, and a mask that clears it if it is off the map.
//
// Channels take the lanes instead where they are adjacent, or where points are few.
//
// For the input's gradient a task owns its maps, and for the points' gradient its points, so neither needs atomics.
#include "cpu/sampling/simd/point_sample.h"

#include <c10/util/bit_cast.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "common/bilinear.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/base/simd/transpose.h"
#include "cpu/base/simd/vec.h"

namespace mylib::cpu {
namespace {

template <typename T>
struct Task {
  int64_t image, first_channel, end_channel, first_point, end_point;

  Task(const PointProblem<T>& problem, int64_t number)
      : image(number / problem.point_parts() / problem.channel_parts()),
        first_channel(number / problem.point_parts() % problem.channel_parts() * problem.task_channels),
        end_channel(std::min(first_channel + problem.task_channels, problem.channels)),
        first_point(number % problem.point_parts() * problem.task_points),
        end_point(std::min(first_point + problem.task_points, problem.point_count)) {}
};

// Two adjacent floats as one word, and two such words or four floats as a short vector. They may lie at any float.
typedef double Word __attribute__((may_alias, aligned(4)));
typedef double TwoWords __attribute__((vector_size(16)));
typedef float FourFloats __attribute__((vector_size(16), may_alias, aligned(4)));

C10_ALWAYS_INLINE FourFloats pairs_at(const float* first, const float* second) {
  return FourFloats(TwoWords{*reinterpret_cast<const Word*>(first), *reinterpret_cast<const Word*>(second)});
}

// left[i] and right[i] are the two floats at row + offsets[i], for `count` rounded up to a multiple of 4.
C10_ALWAYS_INLINE void read_pairs(const float* row, const int32_t* offsets, int64_t count, float* left, float* right) {
  for (int64_t i = 0; i < count; i += 4) {
    const FourFloats a = pairs_at(row + offsets[i], row + offsets[i + 1]);
    const FourFloats b = pairs_at(row + offsets[i + 2], row + offsets[i + 3]);
    *reinterpret_cast<FourFloats*>(left + i) = FourFloats{a[0], a[2], b[0], b[2]};
    *reinterpret_cast<FourFloats*>(right + i) = FourFloats{a[1], a[3], b[1], b[3]};
  }
}

// Adds values[k][i] to corner k of the cell at map + offsets[i], for `count` rounded up to a multiple of 4.
C10_ALWAYS_INLINE void add_to_cells(float* map, int64_t row_stride, const int32_t* offsets, int64_t count,
                                    const float (&values)[4][kPointChunk]) {
  const auto add = [&](int64_t i, FourFloats corners) {
    float *const top = map + offsets[i], *const bottom = top + row_stride;
    const auto sums = TwoWords(pairs_at(top, bottom) + corners);
    *reinterpret_cast<Word*>(top) = sums[0], *reinterpret_cast<Word*>(bottom) = sums[1];
  };
  for (int64_t i = 0; i < count; i += 4) {
    const auto corner = [&](int k) -> FourFloats { return *reinterpret_cast<const FourFloats*>(values[k] + i); };
    const FourFloats a = corner(0), b = corner(1), c = corner(2), d = corner(3);
    const FourFloats ab01{a[0], b[0], a[1], b[1]}, ab23{a[2], b[2], a[3], b[3]};
    const FourFloats cd01{c[0], d[0], c[1], d[1]}, cd23{c[2], d[2], c[3], d[3]};
    const auto half = [](FourFloats top, FourFloats bottom, int k) {
      return FourFloats(TwoWords{TwoWords(top)[k], TwoWords(bottom)[k]});
    };
    add(i, half(ab01, cd01, 0)), add(i + 1, half(ab01, cd01, 1));
    add(i + 2, half(ab23, cd23, 0)), add(i + 3, half(ab23, cd23, 1));
  }
}

// Some points on maps of one size and layout, and a value for each of their corners.
template <typename T>
class alignas(64) Chunk {
  using Offset = at::vec::int_same_size_t<T>;
  static constexpr int64_t L = kLanes<T>;

 public:
  Chunk(const PointProblem<T>& problem, int32_t row_stride, int32_t column_stride)
      : height_(problem.height), width_(problem.width), row_stride_(row_stride), column_stride_(column_stride) {}

  // Inner points get what bilinear::Cell would give them, without its care for the edges.
  C10_NOINLINE void locate(const T* points, int64_t count) {
    count_ = count;
    outer_.clear();
    if (by_corners_) return locate_corners(points);
    const Vec<T> last_row(height_ - 1), last_column(width_ - 1), zero(0);
    const Vec<Offset> row_stride(row_stride_), column_stride(column_stride_);
    int outer_lanes[kPointChunk / L];
    for (int64_t i = 0; i < count; i += L) {
      const auto [x, y] = positions(points, i);
      const Vec<T> inner = (x >= zero) & (x < last_column) & (y >= zero) & (y < last_row);
      const Vec<T> column = (x & inner).floor(), row = (y & inner).floor();
      (x - column).store(right_ + i), (y - row).store(down_ + i);
      (whole(row) * row_stride + whole(column) * column_stride).store(offsets_ + i);
      outer_lanes[i / L] = (inner & Vec<T>(1)).zero_mask();
    }
    for (int64_t start = 0; start < count; start += L) {
      for (unsigned lanes = outer_lanes[start / L]; lanes; lanes &= lanes - 1) {
        const int64_t i = start + __builtin_ctz(lanes);
        if (i >= count) break;
        const auto cell = bilinear::Cell<T>::at_normalized(points[2 * i + 1], points[2 * i], height_, width_);
        down_[i] = cell.down, right_[i] = cell.right;
        outer_.push_back({i, cell.top, cell.left});
      }
    }
  }

  C10_ALWAYS_INLINE Vec<T> down(int64_t i) const { return Vec<T>::loadu(down_ + i); }
  C10_ALWAYS_INLINE Vec<T> right(int64_t i) const { return Vec<T>::loadu(right_ + i); }

  C10_ALWAYS_INLINE bilinear::Corners<Vec<T>> corners(int64_t i) const {
    const auto corner = [&](int k) { return Vec<T>::loadu(values_[k] + i); };
    return {{corner(0), corner(1), corner(2), corner(3)}};
  }

  C10_ALWAYS_INLINE void set_corners(int64_t i, const bilinear::Corners<Vec<T>>& corners) {
    for (int k = 0; k < 4; ++k) corners.at[k].store(values_[k] + i);
  }

  // Sets the corners to their pixels, or to 0 outside the map.
  template <typename Stored>
  C10_NOINLINE void read(const Stored* map) {
    if (by_corners_) return read_corners(map);
    for (int side = 0; side < 2; ++side) {
      const Stored* row = map + side * row_stride_;
      T *left = values_[2 * side], *right = values_[2 * side + 1];
      if constexpr (std::is_same_v<Stored, float>) {
        if (column_stride_ == 1) {
          read_pairs(row, offsets_, count_, left, right);
          continue;
        }
      }
      Stored found[2][kPointChunk];
      for (int64_t i = 0; i < count_; ++i)
        found[0][i] = row[offsets_[i]], found[1][i] = row[offsets_[i] + column_stride_];
      convert_row<T>(left, found[0], count_), convert_row<T>(right, found[1], count_);
    }
    for_outer_corners([&](T& value, bool on_map, int64_t offset) { value = on_map ? static_cast<T>(map[offset]) : 0; });
  }

  // Adds the corners to their pixels, in a map with dense rows. Corners after the last point must be 0.
  C10_NOINLINE void add_to(T* map) {
    if (by_corners_) return add_corners(map);
    for_outer_corners([&](T& value, bool on_map, int64_t offset) {
      if (on_map) map[offset] += value;
      value = 0;
    });
    if constexpr (std::is_same_v<T, float>) {
      add_to_cells(map, row_stride_, offsets_, count_, values_);
    } else {
      for (int64_t i = 0; i < count_; ++i) {
        for (int k = 0; k < 4; ++k) map[offsets_[i] + k / 2 * row_stride_ + k % 2] += values_[k][i];
      }
    }
  }

 private:
  // A point with a corner off the map.
  struct Outer {
    int64_t point;
    int32_t top, left;
  };

  static C10_ALWAYS_INLINE Vec<Offset> whole(const Vec<T>& value) {
    return at::vec::convert_to_int_of_same_size(value);
  }

  // The x and y, in pixels, of a vector of points from the i-th on.
  C10_ALWAYS_INLINE std::pair<Vec<T>, Vec<T>> positions(const T* points, int64_t i) const {
    const int64_t left = 2 * (count_ - i);
    const auto xy = at::vec::deinterleave2(load_as<T>(points + 2 * i, left),
                                           left > L ? load_as<T>(points + 2 * i + L, left - L) : Vec<T>(0));
    return {xy.first * Vec<T>(width_) - Vec<T>(0.5), xy.second * Vec<T>(height_) - Vec<T>(0.5)};
  }

  // A corner off the map gets the offset of the nearest pixel.
  void locate_corners(const T* points) {
    struct Side {
      Vec<Offset> offset;
      Vec<T> on_map;
    };
    const auto sides_of = [](const Vec<T>& low, int32_t size, int64_t stride) {
      const auto side_at = [&](const Vec<Offset>& pixel) {
        const Vec<Offset> nearest = at::vec::clamp(pixel, Vec<Offset>(0), Vec<Offset>(size - 1));
        return Side{nearest * Vec<Offset>(stride), at::vec::cast<T>(nearest == pixel)};
      };
      return std::array<Side, 2>{side_at(whole(low)), side_at(whole(low) + Vec<Offset>(1))};
    };
    for (int64_t i = 0; i < count_; i += L) {
      const auto [x, y] = positions(points, i);
      const auto column = bilinear::locate<bilinear::Use::kDerivative>(x, Vec<T>(width_));
      const auto row = bilinear::locate<bilinear::Use::kDerivative>(y, Vec<T>(height_));
      const Vec<T> nan_or_zero = (column.fraction + row.fraction) * Vec<T>(0);
      (column.fraction + nan_or_zero).store(right_ + i), (row.fraction + nan_or_zero).store(down_ + i);
      const auto rows = sides_of(row.low, height_, row_stride_), columns = sides_of(column.low, width_, column_stride_);
      for (int k = 0; k < 4; ++k) {
        (rows[k / 2].offset + columns[k % 2].offset).store(corner_offsets_[k] + i);
        (rows[k / 2].on_map & columns[k % 2].on_map).store(on_map_[k] + i);
      }
    }
  }

  C10_ALWAYS_INLINE void keep_those_on_map(int k, int64_t i, const Vec<T>& values) {
    (values & Vec<T>::loadu(on_map_[k] + i)).store(values_[k] + i);
  }

  template <typename Stored>
  C10_ALWAYS_INLINE void read_corners(const Stored* map) {
    const int64_t count = count_;
    Stored found[4][kPointChunk];
    for (int k = 0; k < 4; ++k) std::fill_n(found[k] + (count - 1) / L * L, L, Stored(0));
    for (int64_t i = 0; i < count; ++i) {
      for (int k = 0; k < 4; ++k) found[k][i] = map[corner_offsets_[k][i]];
    }
    for (int64_t i = 0; i < count; i += L) {
      for (int k = 0; k < 4; ++k) keep_those_on_map(k, i, load_as<T>(found[k] + i));
    }
  }

  C10_ALWAYS_INLINE void add_corners(T* map) {
    const int64_t count = count_;
    for (int64_t i = 0; i < count; i += L) {
      for (int k = 0; k < 4; ++k) keep_those_on_map(k, i, Vec<T>::loadu(values_[k] + i));
    }
    for (int k = 0; k < 4; ++k) {
      for (int64_t i = 0; i < count; ++i) map[corner_offsets_[k][i]] += values_[k][i];
    }
  }

  template <typename Visit>
  C10_ALWAYS_INLINE void for_outer_corners(Visit visit) {
    for (const Outer& outer : outer_) {
      for (int k = 0; k < 4; ++k) {
        const int32_t y = outer.top + k / 2, x = outer.left + k % 2;
        visit(values_[k][outer.point], bilinear::has_pixel(y, x, height_, width_),
              y * row_stride_ + x * column_stride_);
      }
    }
  }

  T values_[4][kPointChunk] = {}, down_[kPointChunk], right_[kPointChunk];
  T on_map_[4][kPointChunk];  // masks
  Offset offsets_[kPointChunk], corner_offsets_[4][kPointChunk];
  std::vector<Outer> outer_;
  int64_t count_;
  const int32_t height_, width_;
  const int64_t row_stride_, column_stride_;
  const bool by_corners_ = is_mostly_edge(height_, width_);
};

// One point's cell. A corner off the map is read at offset 0, and then cleared.
template <typename T>
struct PointCorners {
  using Bits = at::vec::int_same_size_t<T>;
  int32_t offsets[4];
  Bits kept[4];
  T weights[4];

  C10_ALWAYS_INLINE void locate(const PointProblem<T>& problem, const T* point) {
    const auto cell = bilinear::Cell<T>::at_normalized(point[1], point[0], problem.height, problem.width);
    for (int k = 0; k < 4; ++k) {
      kept[k] = -Bits{cell.has_corner(k, problem.height, problem.width)};
      offsets[k] =
          (int64_t{cell.top + k / 2} * problem.row_stride + int64_t{cell.left + k % 2} * problem.column_stride) &
          kept[k];
      weights[k] = cell.weight(k, T(1));
    }
  }

  // `read(offset)` gives a vector of channels.
  template <typename Read>
  C10_ALWAYS_INLINE Vec<T> sample(Read read) const {
    const auto corner = [&](int k) { return read(offsets[k]) & at::vec::cast<T>(Vec<Bits>(kept[k])); };
    Vec<T> sum = Vec<T>(weights[0]) * corner(0);
    for (int k = 1; k < 4; ++k) sum = fmadd(Vec<T>(weights[k]), corner(k), sum);
    return sum;
  }
};

// Writes a vector for each of `count` points, from `lanes` maps that are `stride` apart.
template <typename T, typename Stored>
C10_NOINLINE void sample_channels(const PointCorners<T>* points, int64_t count, const Stored* maps, int64_t stride,
                                  int64_t lanes, T* vectors) {
  const auto sample_all = [&](auto read) {
    for (int64_t i = 0; i < count; ++i) points[i].sample(read).store(vectors + i * kLanes<T>);
  };
  if (stride == 1) return sample_all([&](int64_t offset) { return load_as<T>(maps + offset, lanes); });
  int64_t starts[kLanes<T>];
  for (int64_t lane = 0; lane < kLanes<T>; ++lane) starts[lane] = std::min(lane, lanes - 1) * stride;
  sample_all([&](int64_t offset) {
    // As a vector of the compiler's, which it fills in a register. An array would go through memory, and stall.
    typedef std::conditional_t<sizeof(Stored) == 2, uint16_t, T> Bits;
    typedef Bits Lanes __attribute__((vector_size(kLanes<T> * sizeof(Stored))));
    Lanes values = {};
#pragma GCC unroll 16
    for (int64_t lane = 0; lane < kLanes<T>; ++lane) values[lane] = c10::bit_cast<Bits>(maps[starts[lane] + offset]);
    Stored stored[kLanes<T>];
    std::memcpy(stored, &values, sizeof(stored));
    return load_as<T>(stored);
  });
}

// Calls `body(first_point, count)` for each chunk of a task, once `chunk` holds it.
template <typename T, typename Body>
C10_ALWAYS_INLINE void for_chunks(const PointProblem<T>& problem, const Task<T>& task, Chunk<T>& chunk, Body body) {
  for (int64_t first = task.first_point; first < task.end_point; first += kPointChunk) {
    const int64_t count = std::min(kPointChunk, task.end_point - first);
    const T* points = problem.points + 2 * (task.image * problem.point_count + first);
    chunk.locate(points, count);
    prefetch(points, 2 * kPointChunk, 2 * kPointChunk);
    body(first, count);
  }
}

template <typename Stored, typename T>
const Stored* map_of(const PointProblem<T>& problem, int64_t image, int64_t channel) {
  return static_cast<const Stored*>(problem.input) + image * problem.image_stride + channel * problem.channel_stride;
}

// Where a channel's samples start in the output or its gradient.
template <typename T>
int64_t samples_of(const PointProblem<T>& problem, int64_t image, int64_t channel) {
  return (image * problem.channels + channel) * problem.point_count;
}

}  // namespace

template <Isa kSet, typename T>
void PointKernels<kSet, T>::forward(const PointProblem<T>& problem, void* output, TaskQueue& tasks) {
  Chunk<T> chunk(problem, problem.row_stride, problem.column_stride);
  with_stored_type<T>(problem.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    for (int64_t number; tasks.next(number);) {
      const Task<T> task(problem, number);
      for_chunks(problem, task, chunk, [&](int64_t first, int64_t count) {
        for (int64_t c = task.first_channel; c < task.end_channel; ++c) {
          chunk.read(map_of<Stored>(problem, task.image, c));
          Stored* samples = static_cast<Stored*>(output) + samples_of(problem, task.image, c) + first;
          for (int64_t i = 0; i < count; i += kLanes<T>) {
            const auto corners = chunk.corners(i),
                       weights = bilinear::weights(chunk.down(i), chunk.right(i), Vec<T>(1));
            Vec<T> sum = weights.at[0] * corners.at[0];
            for (int corner = 1; corner < 4; ++corner) sum = fmadd(weights.at[corner], corners.at[corner], sum);
            store_as(samples + i, sum, count - i);
          }
        }
      });
    }
  });
}

template <Isa kSet, typename T>
void PointKernels<kSet, T>::forward_by_channels(const PointProblem<T>& problem, void* output, TaskQueue& tasks) {
  constexpr int64_t kPointsAtOnce = 64;
  PointCorners<T> points[kPointsAtOnce];
  alignas(64) T vectors[kPointsAtOnce * kLanes<T>];
  for (int64_t number; tasks.next(number);) {
    const Task<T> task(problem, number);
    for (int64_t first = task.first_point; first < task.end_point; first += kPointsAtOnce) {
      const int64_t count = std::min(kPointsAtOnce, task.end_point - first);
      const T* where = problem.points + 2 * (task.image * problem.point_count + first);
      for (int64_t i = 0; i < count; ++i) points[i].locate(problem, where + 2 * i);
      with_stored_type<T>(problem.dtype, [&](auto stored) {
        using Stored = decltype(stored);
        for (int64_t c = task.first_channel; c < task.end_channel; c += kLanes<T>) {
          const int64_t lanes = std::min(kLanes<T>, task.end_channel - c);
          sample_channels(points, count, map_of<Stored>(problem, task.image, c), problem.channel_stride, lanes,
                          vectors);
          Stored* samples = static_cast<Stored*>(output) + samples_of(problem, task.image, c) + first;
          lanes_to_rows(vectors, count, samples, problem.point_count, lanes);
        }
      });
    }
  }
}

template <Isa kSet, typename T>
void PointKernels<kSet, T>::input_gradient(const PointProblem<T>& problem, const void* grad, T* result,
                                           TaskQueue& tasks) {
  const int64_t pixels = int64_t{problem.height} * problem.width;
  Chunk<T> chunk(problem, problem.width, 1);
  for (int64_t number; tasks.next(number);) {
    const Task<T> task(problem, number);
    T* const maps = result + task.image * problem.channels * pixels;
    std::fill(maps + task.first_channel * pixels, maps + task.end_channel * pixels, T(0));
    for_chunks(problem, task, chunk, [&](int64_t first, int64_t count) {
      for (int64_t c = task.first_channel; c < task.end_channel; ++c) {
        with_stored_type<T>(problem.dtype, [&](auto stored) {
          const auto* upstream =
              static_cast<const decltype(stored)*>(grad) + samples_of(problem, task.image, c) + first;
          for (int64_t i = 0; i < count; i += kLanes<T>) {
            chunk.set_corners(i, bilinear::weights(chunk.down(i), chunk.right(i), load_as<T>(upstream + i, count - i)));
          }
          prefetch(upstream, c + 1 < task.end_channel ? problem.point_count : kPointChunk, count);
        });
        chunk.add_to(maps + c * pixels);
      }
    });
  }
}

template <Isa kSet, typename T>
void PointKernels<kSet, T>::points_gradient(const PointProblem<T>& problem, const void* grad, T* result,
                                            TaskQueue& tasks) {
  Chunk<T> chunk(problem, problem.row_stride, problem.column_stride);
  for (int64_t number; tasks.next(number);) {
    const Task<T> task(problem, number);
    for_chunks(problem, task, chunk, [&](int64_t first, int64_t count) {
      alignas(64) T along_x[kPointChunk] = {}, along_y[kPointChunk] = {};
      with_stored_type<T>(problem.dtype, [&](auto stored) {
        using Stored = decltype(stored);
        for (int64_t c = 0; c < problem.channels; ++c) {
          chunk.read(map_of<Stored>(problem, task.image, c));
          const Stored* upstream = static_cast<const Stored*>(grad) + samples_of(problem, task.image, c) + first;
          for (int64_t i = 0; i < count; i += kLanes<T>) {
            const Vec<T> scale = load_as<T>(upstream + i, count - i);
            const auto sample = bilinear::interpolate_by_steps(chunk.corners(i), chunk.down(i), chunk.right(i));
            fmadd(scale, sample.slope_x, Vec<T>::loadu(along_x + i)).store(along_x + i);
            fmadd(scale, sample.slope_y, Vec<T>::loadu(along_y + i)).store(along_y + i);
          }
        }
      });
      T* const pairs = result + 2 * (task.image * problem.point_count + first);
      const T width = problem.width, height = problem.height;
      for (int64_t i = 0; i < count; ++i) pairs[2 * i] = along_x[i] * width, pairs[2 * i + 1] = along_y[i] * height;
    });
  }
}

template struct PointKernels<kIsa, float>;
template struct PointKernels<kIsa, double>;

}  // namespace mylib::cpu
