// Pools planar features with the steps of lines.h, box by box, in passes of a few blocks.
#include <algorithm>
#include <utility>

#include "common/host_device.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/simd/lines.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kMostBlocks = 8;        // that share one pass over the column taps
constexpr int64_t kPassBytes = 24 << 10;  // of lines in a pass, so that they stay in the first cache

// Streams a task's planes into the cache a little ahead of its boxes, whose scattered reads the hardware cannot
// foresee. It stays idle unless the boxes are dense enough to read most of the planes anyway.
template <typename T>
class ReadAhead {
 public:
  explicit ReadAhead(const RoiTask<T>& task) : task_(task), item_(c10::elementSize(task.dtype)) {
    const int64_t blocks = task.rois.size() * (task.rows_in_lanes ? ceil_div(task.rows, kLanes<T>) : task.rows);
    const int64_t even_pace = task.height * task.row_stride * item_ / blocks;
    if (even_pace <= kFastestPace) pace_ = round_up(even_pace, kLine) + kLine;
  }

  void aim_past(const RoiTaps<T>& roi) {
    const Items<Tap<T>> last_rows = (&roi)[std::min(kBoxesAhead, task_.rois.last - &roi - 1)].list(task_.rows - 1);
    if (last_rows.size()) goal_ = (last_rows.last[-1].index + 1) * task_.row_stride * item_;
    if (roi.list(0).size()) done_ = std::max(done_, roi.list(0).first->index * task_.row_stride * item_);
  }

  // Called for each block.
  C10_ALWAYS_INLINE void step() {
    const int64_t stride = task_.channel_stride * item_, planes = task_.channels.end - task_.channels.begin;
    const char* first = static_cast<const char*>(task_.image) + task_.channels.begin * stride;
    for (const int64_t end = std::min(goal_, done_ + pace_); done_ < end; done_ += kLine) {
      for (int64_t plane = 0; plane < planes; ++plane) prefetch(first, plane * stride + done_, 1);
    }
  }

 private:
  static constexpr int64_t kLine = 64, kFastestPace = 6 * kLine, kBoxesAhead = 4;
  const RoiTask<T>& task_;
  const int64_t item_;
  int64_t pace_ = 0, goal_ = 0, done_ = 0;  // in bytes of a plane
};

template <typename T>
int64_t blocks_per_pass(int64_t runs) {
  if (kLargestGroup == 1) return 1;
  const int64_t bytes = runs * kLanes<T> * kLanes<T> * sizeof(T);
  return bytes * kMostBlocks <= kPassBytes ? kMostBlocks : bytes <= kPassBytes ? 4 : 1;
}

template <typename T>
LineNeeds needs_of(const RoiTask<T>& task) {
  int64_t squares = 0;  // the widest box need not have the most, as it may take fewer blocks in a pass
  for (const RoiTaps<T>& roi : task.rois) {
    const int64_t runs = roi.run_list(0).size();
    squares = std::max(squares, runs * blocks_per_pass<T>(runs));
  }
  return {task.channel_stride, squares, kMostBlocks * task.columns};
}

// Calls `body(Count<N>())`, with N at least `blocks`. The blocks in excess are harmless.
template <typename Body>
C10_ALWAYS_INLINE void with_block_count(int64_t blocks, Body&& body) {
  if constexpr (kLargestGroup > 1) {
    if (blocks > 1) return blocks > 4 ? body(Count<8>()) : body(Count<4>());
  }
  body(Count<1>());
}

// Calls `pass(roi, blocks, count)` for the lines of the task: all, or without a box's first and last ones that have no
// tap.
template <bool kAllLines, typename T, typename Pass>
void for_each_pass(const RoiTask<T>& task, Pass&& pass) {
  const int64_t rows_per_block = task.rows_in_lanes ? kLanes<T> : 1, offset = task.channels.begin * task.channel_stride;
  for (const RoiTaps<T>& roi : task.rois) {
    const int64_t most = blocks_per_pass<T>(roi.run_list(0).size());
    int64_t row = 0, end = task.rows;
    if constexpr (!kAllLines) {
      while (end > 0 && roi.list(end - 1).size() == 0) --end;
      while (row < end && roi.list(row).size() == 0) ++row;
      if (task.rows_in_lanes) row -= row % kLanes<T>;
    }
    while (row < end) {
      Block blocks[kMostBlocks];
      int64_t count = 0;
      for (; count < most && row < end; ++count, row += rows_per_block) {
        const int64_t lanes = task.rows_in_lanes ? std::min(kLanes<T>, task.rows - row) : task.channel_count();
        blocks[count] = {offset, row, lanes};
      }
      pass(roi, blocks, count);
    }
  }
}

// Calls `move(vectors, count, offset, lane_stride, lanes)` on each stretch of the pooled tensor that a pass covers.
template <typename T, typename Move>
void for_each_stretch(const LineBuffers<T>& buffers, const RoiTaps<T>& roi, const Block* blocks, int64_t count,
                      Move&& move) {
  const RoiTask<T>& task = buffers.task;
  const int64_t origin = task.pooled_offset(roi, task.channels.begin), columns = task.columns;
  if (!task.rows_in_lanes) {
    return move(buffers.pooled, count * columns, origin + blocks[0].row * columns, task.bin_count(),
                task.channel_count());
  }
  for (int64_t i = 0; i < count; ++i) {
    move(buffers.pooled + i * columns * kLanes<T>, columns, origin + blocks[i].row * columns, columns, blocks[i].lanes);
  }
}

// The stretches are short and far apart, so the hardware does not fetch them ahead.
template <typename T>
void fetch_pooled(const LineBuffers<T>& buffers, const RoiTaps<T>& roi, const Block* blocks, int64_t count) {
  const RoiTask<T>& task = buffers.task;
  const int64_t item = c10::elementSize(task.dtype);
  const auto fetch = [&](const T*, int64_t length, int64_t offset, int64_t stride, int64_t lanes) {
    if (length == stride) length *= std::exchange(lanes, 1);
    for (int64_t at = offset; at < offset + lanes * stride; at += stride) {
      prefetch(static_cast<const char*>(task.pooled), at * item, length * item);
      if (task.argmax) prefetch(task.argmax, at, length);
    }
  };
  for_each_stretch(buffers, roi, blocks, count, fetch);
}

template <typename Reducer, typename T>
void pool_planes(const RoiTask<T>& task, Workspace<T>& workspace) {
  constexpr int64_t L = kLanes<T>;
  LinePooler<T, Reducer> pooler(task, workspace, needs_of(task));
  ReadAhead<T> read_ahead(task);
  for_each_pass<true>(task, [&](const RoiTaps<T>& roi, const Block* blocks, int64_t count) {
    const Items<int32_t> runs = roi.run_list(0);
    read_ahead.aim_past(roi);
    fetch_pooled(pooler, roi, blocks, count);
    pooler.reduce_rows(roi, blocks, count, runs, [&read_ahead]() C10_ALWAYS_INLINE_ATTRIBUTE { read_ahead.step(); });
    with_block_count(count, [&](auto n) {
      for (int64_t column = 0; column < task.columns; ++column) {
        pooler.template reduce_columns<n()>(roi.list(task.rows + column), runs.size() * L * L,
                                            pooler.pooled + column * L);
      }
    });
    for_each_stretch(pooler, roi, blocks, count,
                     [&](auto... stretch) { write_pooled(task, pooler.reducer, stretch...); });
  });
}

}  // namespace

template <Isa isa, typename T>
void RoiPlaneKernels<isa, T>::pool(const RoiTask<T>& task, Workspace<T>& workspace) {
  with_reducer(task, [&](auto reducer) { pool_planes<decltype(reducer)>(task, workspace); });
}

template <Isa isa, typename T>
void RoiPlaneKernels<isa, T>::spread(const RoiTask<T>& task, Workspace<T>& workspace) {
  constexpr int64_t L = kLanes<T>;
  LineSpreader<T> spreader(task, workspace, needs_of(task));
  task.clear_planes(task.channels.begin, task.channel_count());
  for_each_pass<false>(task, [&](const RoiTaps<T>& roi, const Block* blocks, int64_t count) {
    const Items<int32_t> runs = roi.run_list(0);
    for_each_stretch(spreader, roi, blocks, count, [&](auto... stretch) { read_pooled(task, stretch...); });
    if (&roi + 1 < task.rois.last) fetch_pooled(spreader, (&roi)[1], blocks, count);
    with_block_count(count, [&](auto n) {
      spreader.clear_lines(n() * runs.size());
      for (int64_t column = 0; column < task.columns; ++column) {
        spread_over<n()>(roi.list(task.rows + column), spreader.pooled + column * L, task.columns * L, spreader.lines,
                         runs.size() * L * L, L);
      }
    });
    spreader.spread_rows(roi, blocks, count, runs);
  });
}

#if !defined(CPU_CAPABILITY_AVX512)  // see kPlaneIsa
template struct RoiPlaneKernels<kIsa, float>;
template struct RoiPlaneKernels<kIsa, double>;
#endif

}  // namespace mylib::cpu
