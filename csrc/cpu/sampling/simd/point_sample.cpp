// Bilinear samples at points, with the points in the lanes.
//
// A chunk of points is located once for all the channels of a task. A corner outside the map gets the offset of pixel 0
// and a mask that clears what is read or added there, so no loop branches. For the input's gradient a task owns its
// maps, and for the points' gradient its points, so neither needs atomics.
#include "cpu/sampling/simd/point_sample.h"

#include <algorithm>

#include "common/bilinear.h"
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

template <typename T>
struct alignas(64) Chunk {
  using Bits = at::vec::int_same_size_t<T>;

  // Lanes beyond `count` keep valid offsets from earlier chunks, or these zeros.
  int32_t offsets[4][kPointChunk] = {};
  Bits inside[4][kPointChunk] = {};
  T down[kPointChunk] = {}, right[kPointChunk] = {};

  C10_NOINLINE void locate(const T* __restrict points, int64_t count, int32_t height, int32_t width,
                           uint32_t row_stride, uint32_t column_stride) {
#pragma GCC ivdep
    for (int64_t i = 0; i < count; ++i) {
      const auto cell = bilinear::Cell<T>::at_normalized(points[2 * i + 1], points[2 * i], height, width);
      down[i] = cell.down, right[i] = cell.right;
      const uint32_t first = cell.top * row_stride + cell.left * column_stride;
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        const int32_t mask = -static_cast<int32_t>(cell.has_corner(corner, height, width));
        offsets[corner][i] = (first + corner / 2 * row_stride + corner % 2 * column_stride) & mask;
        inside[corner][i] = mask;
      }
    }
  }

  C10_ALWAYS_INLINE Vec<T> masked(const Vec<T>& values, int corner, int64_t i) const {
    return values & at::vec::cast<T>(Vec<Bits>::loadu(inside[corner] + i));
  }

  C10_ALWAYS_INLINE bilinear::Corners<Vec<T>> weights(int64_t i, const Vec<T>& scale) const {
    return bilinear::weights(Vec<T>::loadu(down + i), Vec<T>::loadu(right + i), scale);
  }

  template <typename Stored>
  C10_ALWAYS_INLINE bilinear::Corners<Vec<T>> read(const Stored* map, int64_t i) const {
    bilinear::Corners<Vec<T>> corners;
#pragma GCC unroll 4
    for (int corner = 0; corner < 4; ++corner) {
      if constexpr (std::is_same_v<Stored, float>) {
        corners.at[corner] = at::vec::gather<sizeof(float)>(map, Vec<int32_t>::loadu(offsets[corner] + i));
      } else {
        Stored lanes[kLanes<T>];
        for (int64_t lane = 0; lane < kLanes<T>; ++lane) lanes[lane] = map[offsets[corner][i + lane]];
        corners.at[corner] = load_as<T>(lanes);
      }
      corners.at[corner] = masked(corners.at[corner], corner, i);
    }
    return corners;
  }
};

// Calls `body(first_point, count)` for each chunk of a task, once `chunk` holds it.
template <typename T, typename Body>
C10_ALWAYS_INLINE void for_chunks(const PointProblem<T>& problem, const Task<T>& task, Chunk<T>& chunk,
                                  int32_t row_stride, int32_t column_stride, Body body) {
  for (int64_t first = task.first_point; first < task.end_point; first += kPointChunk) {
    const int64_t count = std::min(kPointChunk, task.end_point - first);
    chunk.locate(problem.points + 2 * (task.image * problem.point_count + first), count, problem.height, problem.width,
                 row_stride, column_stride);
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
  Chunk<T> chunk;
  with_stored_type<T>(problem.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    for (int64_t number; tasks.next(number);) {
      const Task<T> task(problem, number);
      for_chunks(problem, task, chunk, problem.row_stride, problem.column_stride, [&](int64_t first, int64_t count) {
        for (int64_t c = task.first_channel; c < task.end_channel; ++c) {
          const Stored* map = map_of<Stored>(problem, task.image, c);
          Stored* samples = static_cast<Stored*>(output) + samples_of(problem, task.image, c) + first;
          for (int64_t i = 0; i < count; i += kLanes<T>) {
            const auto corners = chunk.read(map, i), weights = chunk.weights(i, Vec<T>(1));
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
void PointKernels<kSet, T>::input_gradient(const PointProblem<T>& problem, const void* grad, T* result,
                                           TaskQueue& tasks) {
  const int64_t pixels = int64_t{problem.height} * problem.width;
  Chunk<T> chunk;
  alignas(64) T shares[4][kPointChunk];
  for (int64_t number; tasks.next(number);) {
    const Task<T> task(problem, number);
    T* const maps = result + task.image * problem.channels * pixels;
    std::fill(maps + task.first_channel * pixels, maps + task.end_channel * pixels, T(0));
    for_chunks(problem, task, chunk, problem.width, 1, [&](int64_t first, int64_t count) {
      for (int64_t c = task.first_channel; c < task.end_channel; ++c) {
        with_stored_type<T>(problem.dtype, [&](auto stored) {
          const auto* upstream =
              static_cast<const decltype(stored)*>(grad) + samples_of(problem, task.image, c) + first;
          for (int64_t i = 0; i < count; i += kLanes<T>) {
            const auto weights = chunk.weights(i, load_as<T>(upstream + i, count - i));
            for (int k = 0; k < 4; ++k) chunk.masked(weights.at[k], k, i).store(shares[k] + i);
          }
        });
        T* const map = maps + c * pixels;
        for (int64_t i = 0; i < count; ++i) {
          for (int corner = 0; corner < 4; ++corner) map[chunk.offsets[corner][i]] += shares[corner][i];
        }
      }
    });
  }
}

template <Isa kSet, typename T>
void PointKernels<kSet, T>::points_gradient(const PointProblem<T>& problem, const void* grad, T* result,
                                            TaskQueue& tasks) {
  Chunk<T> chunk;
  for (int64_t number; tasks.next(number);) {
    const Task<T> task(problem, number);
    for_chunks(problem, task, chunk, problem.row_stride, problem.column_stride, [&](int64_t first, int64_t count) {
      alignas(64) T along_x[kPointChunk] = {}, along_y[kPointChunk] = {};
      with_stored_type<T>(problem.dtype, [&](auto stored) {
        using Stored = decltype(stored);
        for (int64_t c = 0; c < problem.channels; ++c) {
          const Stored* map = map_of<Stored>(problem, task.image, c);
          const Stored* upstream = static_cast<const Stored*>(grad) + samples_of(problem, task.image, c) + first;
          for (int64_t i = 0; i < count; i += kLanes<T>) {
            const Vec<T> scale = load_as<T>(upstream + i, count - i);
            const auto sample = bilinear::interpolate_by_steps(chunk.read(map, i), Vec<T>::loadu(chunk.down + i),
                                                               Vec<T>::loadu(chunk.right + i));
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
