#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

#include "cpu/base/isa.h"
#include "cpu/base/parallel.h"

namespace mylib::cpu {

// Points are located this many at a time.
constexpr int64_t kPointChunk = 256;

// Whether so many points fall on the edge of a map that it would be slow to handle each alone. If not, the map is at
// least 2 by 2, so the cell at offset 0 can be read.
inline bool is_mostly_edge(int64_t height, int64_t width) {
  constexpr int64_t kFewestPointsPerEdgePoint = 12;
  return kFewestPointsPerEdgePoint * (height + width) > height * width;
}

template <typename T>
struct PointProblem {
  // [N, C, H, W], of type T or, beside float, of a half type. Offsets within a map fit 32 bits.
  const void* input;
  c10::ScalarType dtype;
  int64_t channels, image_stride, channel_stride;
  int32_t height, width, row_stride, column_stride;

  const T* points;  // contiguous
  int64_t point_count;

  // A task is this many channels and this many points of one image.
  int64_t task_channels, task_points;

  int64_t channel_parts() const { return (channels + task_channels - 1) / task_channels; }
  int64_t point_parts() const { return (point_count + task_points - 1) / task_points; }
};

// Results and `grad` are contiguous. `output` and `grad` have the input's dtype.
template <Isa, typename T>
struct PointKernels {
  static void forward(const PointProblem<T>& problem, void* output, TaskQueue& tasks);

  // The same values, with channels in the lanes.
  static void forward_by_channels(const PointProblem<T>& problem, void* output, TaskQueue& tasks);

  // A task must hold all the points.
  static void input_gradient(const PointProblem<T>& problem, const void* grad, T* result, TaskQueue& tasks);

  // A task must hold all the channels.
  static void points_gradient(const PointProblem<T>& problem, const void* grad, T* result, TaskQueue& tasks);
};

}  // namespace mylib::cpu
