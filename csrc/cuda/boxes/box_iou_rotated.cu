#include "cuda/boxes/box_iou_rotated.h"

#include "cuda/base/launch.cuh"

namespace mylib::cuda {
namespace {

constexpr int kRowsPerTask = 8, kColumnsPerTask = 128;

template <typename T>
__global__ void prepare_boxes(const T* rows, int64_t count, RotatedBox* shapes) {
  for (int64_t i : grid_stride(count)) shapes[i] = rotated_box(rows + 5 * i);
}

// A thread holds one column's box while it goes down a few rows, so a warp reads one row's box and writes adjacent
// IoUs.
__global__ void rotated_ious(RotatedIous p, int64_t column_tasks, int64_t tasks) {
  for (int64_t task : block_stride(tasks)) {
    const int64_t column = task % column_tasks * kColumnsPerTask + threadIdx.x,
                  first = task / column_tasks * kRowsPerTask;
    if (column >= p.column_count) continue;
    const RotatedBox box = p.columns[column];
    for (int64_t row = first; row < lesser(p.row_count, first + kRowsPerTask); ++row) {
      const double iou = rotated_iou(p.rows[p.paired ? column : row], box, p.mode);
      if (p.wide) {
        static_cast<double*>(p.ious)[row * p.column_count + column] = iou;
      } else {
        static_cast<float*>(p.ious)[row * p.column_count + column] = static_cast<float>(iou);
      }
    }
  }
}

}  // namespace

void launch_rotated_boxes(Stream stream, bool wide, const void* rows, int64_t count, RotatedBox* shapes) {
  const Grid grid = grid_for_threads(stream, count);
  if (wide) return launch(prepare_boxes<double>, stream, grid, static_cast<const double*>(rows), count, shapes);
  launch(prepare_boxes<float>, stream, grid, static_cast<const float*>(rows), count, shapes);
}

void launch_rotated_ious(Stream stream, const RotatedIous& problem) {
  const int64_t column_tasks = ceil_div<int64_t>(problem.column_count, kColumnsPerTask);
  const int64_t tasks = column_tasks * ceil_div<int64_t>(problem.row_count, kRowsPerTask);
  launch(rotated_ious, stream, grid_for_blocks(stream, tasks, kColumnsPerTask), problem, column_tasks, tasks);
}

}  // namespace mylib::cuda
