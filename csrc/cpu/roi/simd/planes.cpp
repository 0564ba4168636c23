// Pools planar features in place, one axis at a time, so that the cost follows the boxes and not the map.
//
// A line is one row of bins in one channel. Its tapped rows are combined first, with columns in the lanes. A transpose
// then puts a block of lines in the lanes, and their tapped columns are combined. The backward runs the same steps in
// reverse. A block is one row of bins in several channels or, when channels are few, several rows in one channel.
#include <algorithm>
#include <cstring>
#include <utility>

#include "common/host_device.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/simd/reducers.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kMostBlocks = 8;        // that share one pass over the column taps
constexpr int64_t kPassBytes = 24 << 10;  // of lines in a pass, so that they stay in the first cache
constexpr int64_t kBoxesPerRound = 1024;  // position-sensitive results are gathered for this many boxes at a time

// Lines that share the lanes of a vector.
struct Block {
  int64_t offset;  // of the first lane's plane in the image
  int64_t row;     // of bins, for the first lane
  int64_t lanes;
};

// Streams a task's planes into the cache a little ahead of its boxes, whose scattered reads the hardware cannot
// foresee. It stays idle unless the boxes are dense enough to read most of the planes anyway.
template <typename T>
class ReadAhead {
 public:
  explicit ReadAhead(const RoiTask<T>& task) : task_(task), item_(c10::elementSize(task.dtype)) {
    const int64_t blocks = task.rois.size() * (task.rows_in_lanes ? ceil_div(task.rows, kLanes<T>) : task.rows);
    const int64_t even_pace = task.height * task.row_stride * item_ / blocks;
    if (!task.options.position_sensitive && even_pace <= 6 * kLine) pace_ = round_up(even_pace, kLine) + kLine;
  }

  void aim_past(const RoiTaps<T>& roi) {
    const Items<Tap<T>> last_rows = (&roi)[std::min<int64_t>(4, task_.rois.last - &roi - 1)].list(task_.rows - 1);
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
  static constexpr int64_t kLine = 64;
  const RoiTask<T>& task_;
  const int64_t item_;
  int64_t pace_ = 0, goal_ = 0, done_ = 0;  // in bytes of a plane
};

// The steps that pooling and its backward both take, and their buffers.
template <typename T>
struct Passes {
  static constexpr int64_t L = kLanes<T>;

  const RoiTask<T>& task;
  const int64_t plane_stride;  // from one channel of the pooled tensor to the next
  int64_t part_size;           // of all buffers; an argmax has a second set
  T *square, *lines, *pooled;

  Passes(const RoiTask<T>& task, Workspace<T>& workspace, int parts)
      : task(task), plane_stride(task.channel_stride * (task.options.position_sensitive ? task.bin_count() : 1)) {
    int64_t lines_size = 0;  // the widest box need not have the most, as it may take fewer blocks in a pass
    const int64_t run_lists = task.options.position_sensitive ? task.columns : 1;
    for (const RoiTaps<T>& roi : task.rois) {
      const int64_t runs = roi.run_starts[run_lists] - roi.run_starts[0];
      lines_size = std::max(lines_size, runs * L * L * blocks_per_pass(runs));
    }
    const int64_t pooled_vectors =
        task.options.position_sensitive ? std::min(task.rois.size(), kBoxesPerRound) * L : kMostBlocks * task.columns;
    part_size = L * L + lines_size + pooled_vectors * L;
    square = workspace.reserve(parts * part_size);
    lines = square + L * L;
    pooled = lines + lines_size;
  }

  static int64_t blocks_per_pass(int64_t runs) {
    if (kLargestGroup<T> == 1) return 1;
    const int64_t bytes = runs * L * L * sizeof(T);
    return bytes * kMostBlocks <= kPassBytes ? kMostBlocks : bytes <= kPassBytes ? 4 : 1;
  }

  // Calls `body(Count<N>())`, with N at least `blocks`. The blocks in excess are harmless.
  template <typename Body>
  static C10_ALWAYS_INLINE void with_block_count(int64_t blocks, Body&& body) {
    if constexpr (kLargestGroup<T> > 1) {
      if (blocks > 1) return blocks > 4 ? body(Count<8>()) : body(Count<4>());
    }
    body(Count<1>());
  }

  // Calls `pass(roi, blocks, count)` for all lines of the task.
  template <typename Pass>
  void for_each_pass(Pass&& pass) const {
    const int64_t rows_per_block = task.rows_in_lanes ? L : 1, offset = task.channels.begin * plane_stride;
    for (const RoiTaps<T>& roi : task.rois) {
      const int64_t most = blocks_per_pass(roi.run_list(0).size());
      for (int64_t row = 0; row < task.rows;) {
        Block blocks[kMostBlocks];
        int64_t count = 0;
        for (; count < most && row < task.rows; ++count, row += rows_per_block) {
          const int64_t lanes = task.rows_in_lanes ? std::min(L, task.rows - row) : channel_count();
          blocks[count] = {offset, row, lanes};
        }
        pass(roi, blocks, count);
      }
    }
  }

  // Calls `move(vectors, count, offset, lane_stride, lanes)` on each stretch of `pooled` that a pass covers.
  template <typename Move>
  void for_each_stretch(const RoiTaps<T>& roi, const Block* blocks, int64_t count, Move&& move) const {
    const int64_t origin = task.pooled_offset(roi, task.channels.begin), columns = task.columns;
    if (!task.rows_in_lanes) {
      return move(pooled, count * columns, origin + blocks[0].row * columns, task.bin_count(), channel_count());
    }
    for (int64_t i = 0; i < count; ++i) {
      move(pooled + i * columns * L, columns, origin + blocks[i].row * columns, columns, blocks[i].lanes);
    }
  }

  // The stretches are short and far apart, so the hardware does not fetch them ahead.
  void fetch_pooled(const RoiTaps<T>& roi, const Block* blocks, int64_t count) const {
    const int64_t item = c10::elementSize(task.dtype);
    for_each_stretch(roi, blocks, count, [&](const T*, int64_t length, int64_t offset, int64_t stride, int64_t lanes) {
      if (length == stride) length *= std::exchange(lanes, 1);
      for (int64_t at = offset; at < offset + lanes * stride; at += stride) {
        prefetch(static_cast<const char*>(task.pooled), at * item, length * item);
        if (task.argmax) prefetch(task.argmax, at, length);
      }
    });
  }

  // Position-sensitive bins go one by one, each through all boxes while its planes are in the cache. Calls
  // `before(rois)`, then `visit(roi, block, column, vector)` for each bin of each box, then `after(rois)`.
  template <typename Before, typename Visit, typename After>
  void for_each_sensitive_bin(Before&& before, Visit&& visit, After&& after) const {
    for (int64_t first = 0; first < task.rois.size(); first += kBoxesPerRound) {
      const Items<RoiTaps<T>> rois{task.rois.first + first,
                                   task.rois.first + std::min(first + kBoxesPerRound, task.rois.size())};
      before(rois);
      for (int64_t bin = task.bins.begin; bin < task.bins.end; ++bin) {
        const Block block{task.channels.begin * plane_stride + bin * task.channel_stride, bin / task.columns,
                          channel_count()};
        const int64_t column = bin % task.columns;
        for (int64_t i = 0; i < rois.size(); ++i) {
          visit(rois.first[i], block, column, pooled + (i * L + bin - task.bins.begin) * L);
        }
      }
      after(rois);
    }
  }

  template <typename Move>
  void for_each_sensitive_stretch(Items<RoiTaps<T>> rois, Move&& move) const {
    for (int64_t i = 0; i < rois.size(); ++i) {
      move(pooled + i * L * L, task.bins.end - task.bins.begin,
           task.pooled_offset(rois.first[i], task.channels.begin) + task.bins.begin, task.bin_count(), channel_count());
    }
  }

  int64_t channel_count() const { return task.channels.end - task.channels.begin; }
};

template <typename T, typename Reducer>
class Pooler : Passes<T> {
  using Base = Passes<T>;
  using Base::L, Base::task, Base::square, Base::lines, Base::pooled;

 public:
  Pooler(const RoiTask<T>& task, Workspace<T>& workspace) : Base(task, workspace, Reducer::kParts), read_ahead_(task) {
    if constexpr (Reducer::kParts == 2) {
      reducer_ = {this->part_size, 0, task.width, Vec<typename Reducer::Int>::arange(0, 1)};
    }
  }

  void run() {
    const auto write = [&](auto... stretch) { write_pooled(task, reducer_, stretch...); };
    if constexpr (std::is_same_v<Reducer, Sum<T>>) {
      if (task.options.position_sensitive) {
        const auto visit = [&](const RoiTaps<T>& roi, const Block& block, int64_t column, T* result) {
          reduce_rows(roi, &block, 1, roi.run_list(column));
          reduce_columns<1>(roi.list(task.rows + column), 0, result);
        };
        return this->for_each_sensitive_bin([](auto) {}, visit,
                                            [&](auto rois) { this->for_each_sensitive_stretch(rois, write); });
      }
    }
    this->for_each_pass([&](const RoiTaps<T>& roi, const Block* blocks, int64_t count) {
      const Items<int32_t> runs = roi.run_list(0);
      read_ahead_.aim_past(roi);
      this->fetch_pooled(roi, blocks, count);
      reduce_rows(roi, blocks, count, runs);
      Base::with_block_count(count, [&](auto n) {
        for (int64_t column = 0; column < task.columns; ++column) {
          reduce_columns<n()>(roi.list(task.rows + column), runs.size() * L * L, pooled + column * L);
        }
      });
      this->for_each_stretch(roi, blocks, count, write);
    });
  }

 private:
  void reduce_rows(const RoiTaps<T>& roi, const Block* blocks, int64_t count, Items<int32_t> runs) {
    with_stored_type<T>(task.dtype, [&](auto stored) {
      reduce_rows_of(static_cast<const decltype(stored)*>(task.image), roi, blocks, count, runs);
    });
  }

  // Fills `lines` with a vector for each column of each run of each block.
  template <typename Stored>
  C10_NOINLINE void reduce_rows_of(const Stored* image, const RoiTaps<T>& roi, const Block* blocks, int64_t count,
                                   Items<int32_t> runs) {
    const int64_t row_stride = task.row_stride, plane_stride = this->plane_stride;
    const bool rows_in_lanes = task.rows_in_lanes;
    Reducer reducer = reducer_;
    T *const square = this->square, *target = lines;
    for (const Block block : Items<Block>{blocks, blocks + count}) {
      const Items<Tap<T>> shared_taps = roi.list(block.row);
      read_ahead_.step();
      for (const int32_t run : runs) {
        if constexpr (Reducer::kParts == 2) reducer.first_pixel = run;
        const auto reduce_lanes = [&](auto n, int64_t lane, Items<Tap<T>> taps, const Stored* plane) {
          reduce<n()>(reducer, taps, square + lane * L, L, [&](auto& state, Tap<T> tap, int i) {
            reducer.add(state, load_as<T>(plane + tap.index * row_stride + i * plane_stride), tap);
          });
        };
        const Stored* origin = image + block.offset + run;
        if (rows_in_lanes) {
          for (int64_t i = 0; i < block.lanes; ++i) reduce_lanes(Count<1>(), i, roi.list(block.row + i), origin);
        } else {
          for_groups<kLargestGroup<T> / Reducer::kParts>(block.lanes, [&](auto n, int64_t lane) {
            reduce_lanes(n, lane, shared_taps, origin + lane * plane_stride);
          });
        }
        for (int part = 0; part < Reducer::kParts; ++part) {
          transpose_square(square + part * this->part_size, L, target + part * this->part_size, L);
        }
        target += L * L;
      }
    }
  }

  template <int N>
  C10_ALWAYS_INLINE void reduce_columns(Items<Tap<T>> taps, int64_t block_size, T* target) const {
    const T* source = lines;
    reduce<N>(reducer_, taps, target, task.columns * L, [&](auto& state, Tap<T> tap, int block) {
      reducer_.merge(state, source + tap.index * L + block * block_size, tap);
    });
  }

  Reducer reducer_;
  ReadAhead<T> read_ahead_;
};

template <typename T>
class Spreader : Passes<T> {
  using Base = Passes<T>;
  using Base::L, Base::task, Base::square, Base::lines, Base::pooled;

 public:
  Spreader(const RoiTask<T>& task, Workspace<T>& workspace) : Base(task, workspace, 1) {}

  void run() {
    clear_planes();
    const auto read = [&](auto... stretch) { read_pooled(task, stretch...); };
    if (task.options.position_sensitive) {
      const auto visit = [&](const RoiTaps<T>& roi, const Block& block, int64_t column, const T* grad) {
        const Items<int32_t> runs = roi.run_list(column);
        clear_lines(runs.size());
        spread_over<1>(roi.list(task.rows + column), grad, 0, lines, 0, L);
        spread_rows(roi, &block, 1, runs);
      };
      return this->for_each_sensitive_bin([&](auto rois) { this->for_each_sensitive_stretch(rois, read); }, visit,
                                          [](auto) {});
    }
    this->for_each_pass([&](const RoiTaps<T>& roi, const Block* blocks, int64_t count) {
      const Items<int32_t> runs = roi.run_list(0);
      this->for_each_stretch(roi, blocks, count, read);
      if (&roi + 1 < task.rois.last) this->fetch_pooled((&roi)[1], blocks, count);
      Base::with_block_count(count, [&](auto n) {
        clear_lines(n() * runs.size());
        for (int64_t column = 0; column < task.columns; ++column) {
          spread_over<n()>(roi.list(task.rows + column), pooled + column * L, task.columns * L, lines,
                           runs.size() * L * L, L);
        }
      });
      spread_rows(roi, blocks, count, runs);
    });
  }

 private:
  void clear_planes() {
    const bool sensitive = task.options.position_sensitive;
    const int64_t first = sensitive ? task.bins.begin : 0, count = sensitive ? task.bins.end - first : 1;
    for (int64_t channel = task.channels.begin; channel < task.channels.end; ++channel) {
      T* planes = static_cast<T*>(task.image) + channel * this->plane_stride + first * task.channel_stride;
      std::memset(planes, 0, count * task.height * task.width * sizeof(T));
    }
  }

  C10_ALWAYS_INLINE void clear_lines(int64_t squares) {
    for (T *line = lines, *end = lines + squares * L * L; line < end; line += L * L) {
#pragma GCC unroll 16
      for (int64_t i = 0; i < L; ++i) Vec<T>(0).store(line + i * L);
    }
  }

  C10_NOINLINE void spread_rows(const RoiTaps<T>& roi, const Block* blocks, int64_t count, Items<int32_t> runs) {
    const int64_t row_stride = task.row_stride, plane_stride = this->plane_stride;
    const bool rows_in_lanes = task.rows_in_lanes;
    T *const image = static_cast<T*>(task.image), *const square = this->square;
    const T* source = lines;
    for (const Block block : Items<Block>{blocks, blocks + count}) {
      const Items<Tap<T>> shared_taps = roi.list(block.row);
      for (const int32_t run : runs) {
        transpose_square(source, L, square, L);
        source += L * L;
        T* origin = image + block.offset + run;
        if (rows_in_lanes) {
          for (int64_t i = 0; i < block.lanes; ++i) {
            spread_over<1>(roi.list(block.row + i), square + i * L, 0, origin, 0, row_stride);
          }
        } else {
          for_groups<kLargestGroup<T>>(block.lanes, [&](auto n, int64_t lane) {
            spread_over<n()>(shared_taps, square + lane * L, L, origin + lane * plane_stride, plane_stride, row_stride);
          });
        }
      }
    }
  }
};

}  // namespace

template <Isa isa, typename T>
void RoiPlaneKernels<isa, T>::pool(const RoiTask<T>& task, Workspace<T>& workspace) {
  with_reducer(task, [&](auto reducer) { Pooler<T, decltype(reducer)>(task, workspace).run(); });
}

template <Isa isa, typename T>
void RoiPlaneKernels<isa, T>::spread(const RoiTask<T>& task, Workspace<T>& workspace) {
  Spreader<T>(task, workspace).run();
}

#if !defined(CPU_CAPABILITY_AVX512)  // see kPlaneIsa
template struct RoiPlaneKernels<kIsa, float>;
template struct RoiPlaneKernels<kIsa, double>;
#endif

}  // namespace mylib::cpu
