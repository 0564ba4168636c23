// The steps that pool planar features in place, one axis at a time, so that the cost follows the boxes and not the map.
//
// A line is one row of bins in one channel. Its tapped rows are combined first, with columns in the lanes. A transpose
// then puts a block of lines in the lanes, and their tapped columns are combined. The backward runs the same steps in
// reverse. A block is one row of bins in several channels or, when channels are few, several rows in one channel.
#pragma once

#include "cpu/base/simd/prefetch.h"
#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/simd/reducers.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// Lines that share the lanes of a vector.
struct Block {
  int64_t offset;  // of the first lane's plane in the image
  int64_t row;     // of bins, for the first lane
  int64_t lanes;
};

// What a kernel asks of the buffers.
struct LineNeeds {
  int64_t plane_stride;  // in the image, from one channel of the pooled tensor to the next
  int64_t squares;       // in `lines`: one for each run of each block
  int64_t pooled_vectors;
};

template <typename T>
struct LineBuffers {
  static constexpr int64_t L = kLanes<T>;

  const RoiTask<T>& task;
  const int64_t plane_stride;
  const int64_t part_size;  // of all buffers; an argmax has a second set
  T *square, *lines, *pooled;

  LineBuffers(const RoiTask<T>& task, Workspace<T>& workspace, LineNeeds needs, int parts)
      : task(task),
        plane_stride(needs.plane_stride),
        part_size((kLargestGroup + needs.squares) * L * L + needs.pooled_vectors * L),
        square(workspace.reserve(parts * part_size)),
        lines(square + kLargestGroup * L * L),
        pooled(lines + needs.squares * L * L) {}
};

template <typename T, typename Reducer>
class LinePooler : public LineBuffers<T> {
  using Base = LineBuffers<T>;

 public:
  using Base::L, Base::task, Base::lines;

  LinePooler(const RoiTask<T>& task, Workspace<T>& workspace, LineNeeds needs)
      : Base(task, workspace, needs, Reducer::kParts) {
    if constexpr (Reducer::kParts == 2) {
      reducer = {this->part_size, 0, task.width, Vec<typename Reducer::Int>::arange(0, 1)};
    }
  }

  // Fills `lines` with a vector for each column of each run of each block.
  template <typename BeforeBlock>
  void reduce_rows(const RoiTaps<T>& roi, const Block* blocks, int64_t count, Items<int32_t> runs,
                   BeforeBlock before_block) {
    with_stored_type<T>(task.dtype, [&](auto stored) {
      const auto* image = static_cast<const decltype(stored)*>(task.image);
      task.rows_in_lanes ? reduce_rows_of_plane(image, roi, blocks, count, runs, before_block)
                         : reduce_rows_of_planes(image, roi, blocks, count, runs, before_block);
    });
  }

  // One column of bins in N blocks, which are `block_size` apart in `lines`.
  template <int N>
  C10_ALWAYS_INLINE void reduce_columns(Items<Tap<T>> taps, int64_t block_size, T* target) const {
    const T* source = lines;
    reduce<N>(reducer, taps, target, task.columns * L, [&](auto& state, Tap<T> tap, int block) {
      reducer.merge(state, source + tap.index * L + block * block_size, tap);
    });
  }

  Reducer reducer;

 private:
  C10_ALWAYS_INLINE void transpose_parts(const T* square, T* target) const {
    for (int part = 0; part < Reducer::kParts; ++part) {
      transpose_square(square + part * this->part_size, L, target + part * this->part_size, L);
    }
  }

  // A block's lanes share their taps, so several are reduced side by side.
  template <typename Stored, typename BeforeBlock>
  C10_NOINLINE void reduce_rows_of_planes(const Stored* image, const RoiTaps<T>& roi, const Block* blocks,
                                          int64_t count, Items<int32_t> runs, BeforeBlock before_block) {
    const int64_t row_stride = task.row_stride, plane_stride = this->plane_stride;
    Reducer reducer = this->reducer;
    T *const square = this->square, *target = lines;
    for (const Block block : Items<Block>{blocks, blocks + count}) {
      const Items<Tap<T>> taps = roi.list(block.row);
      before_block();
      for (const int32_t run : runs) {
        if constexpr (Reducer::kParts == 2) reducer.first_pixel = run;
        for_groups<kLargestGroup / Reducer::kParts>(block.lanes, [&](auto n, int64_t lane) {
          const Stored* plane = image + block.offset + run + lane * plane_stride;
          reduce<n()>(reducer, taps, square + lane * L, L, [&](auto& state, Tap<T> tap, int i) {
            reducer.add(state, load_as<T>(plane + tap.index * row_stride + i * plane_stride), tap);
          });
        });
        transpose_parts(square, target);
        target += L * L;
      }
    }
  }

  // Each lane has taps of its own, so several runs are reduced side by side.
  template <typename Stored, typename BeforeBlock>
  C10_NOINLINE void reduce_rows_of_plane(const Stored* image, const RoiTaps<T>& roi, const Block* blocks, int64_t count,
                                         Items<int32_t> runs, BeforeBlock before_block) {
    const int64_t row_stride = task.row_stride;
    Reducer reducer = this->reducer;
    T *const squares = this->square, *target = lines;
    for (const Block block : Items<Block>{blocks, blocks + count}) {
      before_block();
      for_groups<kLargestGroup / Reducer::kParts>(runs.size(), [&](auto n, int64_t first) {
        int64_t starts[kLargestGroup];
        for (int i = 0; i < n(); ++i) starts[i] = runs.first[first + i];
        for (int64_t lane = 0; lane < block.lanes; ++lane) {
          // The rows are short and far apart, so the hardware does not fetch the next block's ahead.
          if (block.row + lane + L < task.rows) {
            const int64_t length = std::min<int64_t>(starts[n() - 1] - starts[0], n() * L) + L;
            for (const Tap<T> tap : roi.list(block.row + lane + L))
              prefetch(image, block.offset + tap.index * row_stride + starts[0], std::max<int64_t>(length, 0));
          }
          reduce<n()>(reducer, roi.list(block.row + lane), squares + lane * L, L * L,
                      [&](auto& state, Tap<T> tap, int i) {
                        if constexpr (Reducer::kParts == 2) reducer.first_pixel = starts[i];
                        reducer.add(state, load_as<T>(image + block.offset + tap.index * row_stride + starts[i]), tap);
                      });
        }
        for (int i = 0; i < n(); ++i, target += L * L) transpose_parts(squares + i * L * L, target);
      });
    }
  }
};

template <typename T>
class LineSpreader : public LineBuffers<T> {
  using Base = LineBuffers<T>;

 public:
  using Base::L, Base::task, Base::lines;

  LineSpreader(const RoiTask<T>& task, Workspace<T>& workspace, LineNeeds needs) : Base(task, workspace, needs, 1) {}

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
          for_groups<kLargestGroup>(block.lanes, [&](auto n, int64_t lane) {
            spread_over<n()>(shared_taps, square + lane * L, L, origin + lane * plane_stride, plane_stride, row_stride);
          });
        }
      }
    }
  }
};

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
