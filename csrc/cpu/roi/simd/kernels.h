// The hot loops of the RoI family. Each bin is a weighted sum, or a maximum, of taps that cpu/roi/taps.h works out once
// for all channels. Where the channels lie decides how they get into the lanes of a vector: see lines.h and pixels.cpp.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <cstring>

#include "common/roi.h"
#include "cpu/base/isa.h"
#include "cpu/base/scratch.h"

namespace mylib::cpu {

template <typename T>
struct Tap {
  uint32_t index;
  T weight;
};

template <typename Item>
struct Items {
  const Item *first, *last;

  const Item* begin() const { return first; }
  const Item* end() const { return last; }
  int64_t size() const { return last - first; }

  template <typename Visit>
  C10_ALWAYS_INLINE void for_each(Visit&& visit) const {
    for (const Item item : *this) visit(item);
  }
};

// Lists of taps: one for each row of bins and then one for each column, or for a rotated box one for each bin.
//
// A tap's index is a row, a column or (rotated) a pixel. For the planes kernels, the tapped columns are covered by
// runs as wide as a vector, and a column's tap counts lanes from the first run instead. Position-sensitive bins read
// different planes, so each column of bins has runs of its own.
template <typename T>
struct RoiTaps {
  int64_t box;  // the row of `boxes` and of the pooled tensor
  Tap<T>* taps;
  const int64_t* list_starts;
  const int32_t* runs;  // the first column of each
  const int64_t* run_starts;

  Items<Tap<T>> list(int64_t i) const { return {taps + list_starts[i], taps + list_starts[i + 1]}; }
  Items<int32_t> run_list(int64_t i) const { return {runs + run_starts[i], runs + run_starts[i + 1]}; }
};

// Some channels of some boxes of one image, or of a band of its rows.
template <typename T>
struct RoiTask {
  Items<RoiTaps<T>> rois;
  roi::Options options;
  int64_t rows, columns;  // of bins
  roi::Span channels;     // of the pooled tensor
  roi::Span bins;         // all, but for position-sensitive planes or tiles at most a vector's worth
  bool rows_in_lanes;     // planes only: the task has one channel, and a vector holds rows of bins

  void* image;  // features of type `dtype`, or their gradient of type T
  int64_t height, width, channel_stride, row_stride, pixel_stride;
  bool adds;              // to the gradient, where `spread` would otherwise clear it first
  bool tiled;             // pixels only: the image is planar, and goes through a channels-last tile
  Items<uint32_t> cells;  // the vector-wide stretches of a plane that the tile holds

  c10::ScalarType dtype;
  void* pooled;      // the whole contiguous output, or its gradient
  uint32_t* argmax;  // if wanted
  int64_t pooled_channels;

  int64_t bin_count() const { return rows * columns; }
  int64_t channel_count() const { return channels.end - channels.begin; }
  int64_t pooled_offset(const RoiTaps<T>& roi, int64_t channel) const {
    return (roi.box * pooled_channels + channel) * bin_count();
  }

  // For a gradient whose planes are contiguous.
  void clear_planes(int64_t first, int64_t count) const {
    for (int64_t plane = first; plane < first + count && !adds; ++plane) {
      std::memset(static_cast<T*>(image) + plane * channel_stride, 0, height * width * sizeof(T));
    }
  }
};

// A thread's scratch. Unused lanes pass through arithmetic, so it starts as zeros rather than as slow denormals.
template <typename T>
class Workspace {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      memory_ = {};
      memory_ = Scratch<T>(capacity_ = count);
      std::memset(memory_.data(), 0, capacity_ * sizeof(T));
    }
    return memory_.data();
  }

 private:
  Scratch<T> memory_;
  int64_t capacity_ = 0;
};

// The planes kernels read whole vectors along a box's rows, at any alignment. Rows are short, so 16 lanes would be
// half idle, and nearly every load would span two cache lines.
template <Isa isa>
constexpr Isa kPlaneIsa = isa == Isa::kAvx512 ? Isa::kAvx2 : isa;

// For images with at least a vector of adjacent columns. `spread` is the backward of `pool`, and clears its planes
// first.
template <Isa, typename T>
struct RoiPlaneKernels {
  static void pool(const RoiTask<T>& task, Workspace<T>& workspace);
  static void spread(const RoiTask<T>& task, Workspace<T>& workspace);
};

// The same for the position-sensitive operators.
template <Isa, typename T>
struct RoiSensitivePlaneKernels {
  static void pool(const RoiTask<T>& task, Workspace<T>& workspace);
  static void spread(const RoiTask<T>& task, Workspace<T>& workspace);
};

// The same through a tile of one bin's planes, for contiguous images.
template <Isa, typename T>
struct RoiSensitiveTileKernels {
  static void pool(const RoiTask<T>& task, Workspace<T>& workspace);
  static void spread(const RoiTask<T>& task, Workspace<T>& workspace);
};

// For images whose channels are adjacent, and for all others through a tile. `spread` adds to the former.
template <Isa, typename T>
struct RoiPixelKernels {
  static int64_t lanes();
  static void pool(const RoiTask<T>& task, Workspace<T>& workspace);
  static void spread(const RoiTask<T>& task, Workspace<T>& workspace);
};

}  // namespace mylib::cpu
