// Pools planar features for the position-sensitive operators, with the steps of lines.h.
//
// Each bin has planes of its own, so bins go one by one, each through all boxes while its planes are in the cache. A
// task has at most a vector's worth of bins and of channels, which makes a box's results one square to transpose.
#include <algorithm>

#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/simd/lines.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kBoxesPerRound = 1024;  // results are gathered for this many boxes at a time

template <typename T>
LineNeeds needs_of(const RoiTask<T>& task) {
  int64_t squares = 0;
  for (const RoiTaps<T>& roi : task.rois) squares = std::max(squares, roi.run_starts[task.columns] - roi.run_starts[0]);
  return {task.channel_stride * task.bin_count(), squares, std::min(task.rois.size(), kBoxesPerRound) * kLanes<T>};
}

template <typename T, typename Round>
void for_each_round(const RoiTask<T>& task, Round&& round) {
  for (int64_t first = 0, count = task.rois.size(); first < count; first += kBoxesPerRound) {
    round(Items<RoiTaps<T>>{task.rois.first + first, task.rois.first + std::min(first + kBoxesPerRound, count)});
  }
}

// Calls `visit(roi, block, column, pooled vector)` for each bin of each box.
template <typename T, typename Visit>
void for_each_bin(const LineBuffers<T>& buffers, Items<RoiTaps<T>> rois, Visit&& visit) {
  constexpr int64_t L = kLanes<T>;
  const RoiTask<T>& task = buffers.task;
  for (int64_t bin = task.bins.begin; bin < task.bins.end; ++bin) {
    const Block block{task.channels.begin * buffers.plane_stride + bin * task.channel_stride, bin / task.columns,
                      task.channel_count()};
    const int64_t column = bin % task.columns;
    for (int64_t i = 0; i < rois.size(); ++i) {
      visit(rois.first[i], block, column, buffers.pooled + (i * L + bin - task.bins.begin) * L);
    }
  }
}

// Calls `move(vectors, count, offset, lane_stride, lanes)` on each box's stretch of the pooled tensor.
template <typename T, typename Move>
void for_each_stretch(const LineBuffers<T>& buffers, Items<RoiTaps<T>> rois, Move&& move) {
  const RoiTask<T>& task = buffers.task;
  for (int64_t i = 0; i < rois.size(); ++i) {
    move(buffers.pooled + i * kLanes<T> * kLanes<T>, task.bins.end - task.bins.begin,
         task.pooled_offset(rois.first[i], task.channels.begin) + task.bins.begin, task.bin_count(),
         task.channel_count());
  }
}

}  // namespace

template <Isa isa, typename T>
void RoiSensitivePlaneKernels<isa, T>::pool(const RoiTask<T>& task, Workspace<T>& workspace) {
  LinePooler<T, Sum<T>> pooler(task, workspace, needs_of(task));
  for_each_round(task, [&](Items<RoiTaps<T>> rois) {
    for_each_bin(pooler, rois, [&](const RoiTaps<T>& roi, const Block& block, int64_t column, T* result) {
      pooler.reduce_rows(roi, &block, 1, roi.run_list(column), [] {});
      pooler.template reduce_columns<1>(roi.list(task.rows + column), 0, result);
    });
    for_each_stretch(pooler, rois, [&](auto... stretch) { write_pooled(task, pooler.reducer, stretch...); });
  });
}

template <Isa isa, typename T>
void RoiSensitivePlaneKernels<isa, T>::spread(const RoiTask<T>& task, Workspace<T>& workspace) {
  LineSpreader<T> spreader(task, workspace, needs_of(task));
  for (int64_t channel = task.channels.begin; channel < task.channels.end; ++channel) {
    task.clear_planes(channel * task.bin_count() + task.bins.begin, task.bins.end - task.bins.begin);
  }
  for_each_round(task, [&](Items<RoiTaps<T>> rois) {
    for_each_stretch(spreader, rois, [&](auto... stretch) { read_pooled(task, stretch...); });
    for_each_bin(spreader, rois, [&](const RoiTaps<T>& roi, const Block& block, int64_t column, const T* grad) {
      const Items<int32_t> runs = roi.run_list(column);
      spreader.clear_lines(runs.size());
      spread_over<1>(roi.list(task.rows + column), grad, 0, spreader.lines, 0, kLanes<T>);
      spreader.spread_rows(roi, &block, 1, runs);
    });
  });
}

#if !defined(CPU_CAPABILITY_AVX512)  // see kPlaneIsa
template struct RoiSensitivePlaneKernels<kIsa, float>;
template struct RoiSensitivePlaneKernels<kIsa, double>;
#endif

}  // namespace mylib::cpu
