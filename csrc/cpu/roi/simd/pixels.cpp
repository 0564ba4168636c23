// Pools with channels in the lanes, pixel by pixel. Channels-last features are read in place.
// Planar ones that do not suit the planes kernels are first transposed into a tile.
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstring>

#include "common/host_device.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/simd/reducers.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kBinsPerRound = 64;
constexpr int64_t kMostVectors = 8;

template <typename T>
using Round = c10::function_ref<void(const RoiTaps<T>&, int64_t, Items<BinTaps<T>>)>;

// Calls `round(roi, first bin, bins)` on all bins of all boxes, a buffer's worth at a time.
template <typename T>
C10_NOINLINE void for_each_round(const RoiTask<T>& task, Round<T> round) {
  const Tap<T> only_row{0, 1};
  const auto width = uint32_t(task.width);
  BinTaps<T> bins[kBinsPerRound];
  for (const RoiTaps<T>& roi : task.rois) {
    int64_t row = 0, column = 0;
    for (int64_t first = 0; first < task.bin_count(); first += kBinsPerRound) {
      const int64_t count = std::min(kBinsPerRound, task.bin_count() - first);
      for (int64_t i = 0; i < count; ++i) {
        bins[i] = task.options.method == roi::Method::kRotated
                      ? BinTaps<T>{{&only_row, &only_row + 1}, roi.list(first + i), width}
                      : BinTaps<T>{roi.list(row), roi.list(task.rows + column), width};
        if (++column == task.columns) column = 0, ++row;
      }
      round(roi, first, {bins, bins + count});
    }
  }
}

// The task's channels of the pixels that its taps name: in the image itself, or in a tile.
template <typename T>
struct Pixels {
  static constexpr int64_t L = kLanes<T>, kPartSize = kMostVectors * kBinsPerRound * L;

  const RoiTask<T>& task;
  const int64_t channels = task.channel_count();
  const int64_t readable = task.tiled ? round_up(channels, L) : channels;
  const int64_t stride = task.tiled ? readable : task.pixel_stride;
  const int64_t tile_size = task.tiled ? task.cells.size() * L * stride : 0;
  T *pooled, *tile;

  Pixels(const RoiTask<T>& task, Workspace<T>& workspace)
      : task(task), pooled(workspace.reserve(2 * kPartSize + tile_size)), tile(pooled + 2 * kPartSize) {}

  // Calls `move(offset in the image, lanes, vectors in the tile, count)` for each cell and each vector of channels.
  template <typename Move>
  void for_each_cell(Move&& move) const {
    for (int64_t channel = 0; channel < channels; channel += L) {
      for (int64_t i = 0; i < task.cells.size(); ++i) {
        const int64_t pixel = task.cells.first[i] * L;
        move((task.channels.begin + channel) * task.channel_stride + pixel, std::min(L, channels - channel),
             tile + i * L * stride + channel, std::min(L, task.height * task.width - pixel));
      }
    }
  }

  template <typename Stored>
  void fill_tile(const Stored* image) const {
    for_each_cell([&](int64_t offset, int64_t lanes, T* vectors, int64_t count) {
      rows_to_lanes(image + offset, task.channel_stride, lanes, vectors, stride, count);
    });
  }

  // Calls `body(Count<N>(), first channel, lanes)` on groups of whole vectors, then on single ones, whole or partial.
  template <typename Body>
  C10_ALWAYS_INLINE void for_each_vector_group(Body&& body) const {
    int64_t channel = 0;
    const auto take = [&](auto n) {
      for (; channel + n() * L <= readable; channel += n() * L) body(n, channel, Count<L>());
    };
    if constexpr (kLargestGroup > 1) take(Count<8>()), take(Count<4>()), take(Count<2>());
    for (; channel < readable; channel += L) body(Count<1>(), channel, std::min(L, readable - channel));
  }

  // Calls `move(vectors, count, offset, lane_stride, lanes)` for each vector of a group.
  template <typename Move>
  void for_each_stretch(const RoiTaps<T>& roi, int64_t first_bin, int64_t bins, int64_t channel, int64_t vectors,
                        Move&& move) const {
    for (int64_t i = 0; i < vectors; ++i, channel += L) {
      move(pooled + i * kBinsPerRound * L, bins, task.pooled_offset(roi, task.channels.begin + channel) + first_bin,
           task.bin_count(), std::min(L, channels - channel));
    }
  }
};

// Fetches the stretches of the pooled tensor that a round will write, a few with each of its bins.
template <typename T>
class WriteAhead {
 public:
  WriteAhead(const RoiTask<T>& task, int64_t offset, int64_t channels, int64_t bins)
      : pooled_(static_cast<const char*>(task.pooled)),
        argmax_(task.argmax),
        item_(c10::elementSize(task.dtype)),
        next_(offset) {
    const bool adjoin = bins == task.bin_count();
    stride_ = adjoin ? channels : task.bin_count();
    length_ = adjoin ? channels : bins;
    per_bin_ = adjoin ? 1 : ceil_div(channels, bins);
    end_ = offset + channels * task.bin_count();
  }

  C10_ALWAYS_INLINE void step() {
    for (int64_t i = 0; i < per_bin_ && next_ < end_; ++i, next_ += stride_) {
      prefetch(pooled_, next_ * item_, length_ * item_);
      if (argmax_) prefetch(argmax_, next_, length_);
    }
  }

 private:
  const char* pooled_;
  const uint32_t* argmax_;
  int64_t item_, next_, end_, stride_, length_, per_bin_;
};

template <typename T, typename Reducer, typename Stored>
C10_NOINLINE void pool_pixels(const Pixels<T>& pixels, Reducer reducer, const Stored* source) {
  constexpr int64_t L = kLanes<T>;
  const RoiTask<T>& task = pixels.task;
  const int64_t stride = pixels.stride;
  if constexpr (Reducer::kParts == 2) reducer.pixels_at = pixels.kPartSize;
  for_each_round<T>(task, [&](const RoiTaps<T>& roi, int64_t first_bin, Items<BinTaps<T>> bins) {
    pixels.for_each_vector_group([&](auto n, int64_t channel, auto lanes) {
      WriteAhead<T> ahead(task, task.pooled_offset(roi, task.channels.begin + channel) + first_bin, n() * L,
                          bins.size());
      for (int64_t bin = 0; bin < bins.size(); ++bin) {
        ahead.step();
        reduce<n()>(reducer, bins.first[bin], pixels.pooled + bin * L, kBinsPerRound * L,
                    [&](auto& state, Tap<T> tap, int i) {
                      reducer.add(state, load_as<T>(source + tap.index * stride + channel + i * L, lanes), tap);
                    });
      }
      pixels.for_each_stretch(roi, first_bin, bins.size(), channel, n(),
                              [&](auto... stretch) { write_pooled(task, reducer, stretch...); });
    });
  });
}

template <typename T>
C10_NOINLINE void spread_pixels(const Pixels<T>& pixels, T* target) {
  constexpr int64_t L = kLanes<T>;
  for_each_round<T>(pixels.task, [&](const RoiTaps<T>& roi, int64_t first_bin, Items<BinTaps<T>> bins) {
    pixels.for_each_vector_group([&](auto n, int64_t channel, auto lanes) {
      pixels.for_each_stretch(roi, first_bin, bins.size(), channel, n(),
                              [&](auto... stretch) { read_pooled(pixels.task, stretch...); });
      for (int64_t bin = 0; bin < bins.size(); ++bin) {
        spread_over<n()>(bins.first[bin], pixels.pooled + bin * L, kBinsPerRound * L, target + channel, L,
                         pixels.stride, lanes);
      }
    });
  });
}

// Position-sensitive neighbours in memory belong to different bins, so no vector can serve them.
// Calls `visit(taps, offset in the image, offset in the pooled tensor)` for each pooled value.
template <typename T, typename Visit>
void for_each_sensitive_value(const RoiTask<T>& task, Visit&& visit) {
  for_each_round<T>(task, [&](const RoiTaps<T>& roi, int64_t first_bin, Items<BinTaps<T>> bins) {
    for (int64_t i = 0, bin = first_bin; i < bins.size(); ++i, ++bin) {
      for (int64_t channel = task.channels.begin; channel < task.channels.end; ++channel) {
        visit(bins.first[i], (channel * task.bin_count() + bin) * task.channel_stride,
              task.pooled_offset(roi, channel) + bin);
      }
    }
  });
}

}  // namespace

template <Isa isa, typename T>
int64_t RoiPixelKernels<isa, T>::lanes() {
  return kLanes<T>;
}

template <Isa isa, typename T>
void RoiPixelKernels<isa, T>::pool(const RoiTask<T>& task, Workspace<T>& workspace) {
  const Pixels<T> pixels(task, workspace);
  with_stored_type<T>(task.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const auto* image = static_cast<const Stored*>(task.image);
    if (task.options.position_sensitive) {
      for_each_sensitive_value(task, [&](const BinTaps<T>& taps, int64_t plane, int64_t value) {
        T sum = 0;
        taps.for_each([&](Tap<T> tap) { sum += tap.weight * T(image[plane + tap.index * task.pixel_stride]); });
        static_cast<Stored*>(task.pooled)[value] = Stored(sum);
      });
    } else if (task.tiled) {
      pixels.fill_tile(image);
      with_reducer(task, [&](auto reducer) { pool_pixels(pixels, reducer, static_cast<const T*>(pixels.tile)); });
    } else {
      with_reducer(task, [&](auto reducer) { pool_pixels(pixels, reducer, image + task.channels.begin); });
    }
  });
}

template <Isa isa, typename T>
void RoiPixelKernels<isa, T>::spread(const RoiTask<T>& task, Workspace<T>& workspace) {
  constexpr int64_t L = kLanes<T>;
  T* image = static_cast<T*>(task.image);
  if (task.options.position_sensitive) {
    return with_stored_type<T>(task.dtype, [&](auto stored) {
      for_each_sensitive_value(task, [&](const BinTaps<T>& taps, int64_t plane, int64_t value) {
        const T grad = static_cast<const decltype(stored)*>(task.pooled)[value];
        taps.for_each([&](Tap<T> tap) { image[plane + tap.index * task.pixel_stride] += tap.weight * grad; });
      });
    });
  }
  const Pixels<T> pixels(task, workspace);
  if (!task.tiled) return spread_pixels(pixels, image + task.channels.begin);

  if (task.adds) {
    pixels.fill_tile(static_cast<const T*>(image));
  } else {
    std::memset(pixels.tile, 0, pixels.tile_size * sizeof(T));
  }
  spread_pixels(pixels, pixels.tile);
  task.clear_planes(task.channels.begin, pixels.channels);
  pixels.for_each_cell([&](int64_t offset, int64_t lanes, const T* vectors, int64_t count) {
    for (int64_t i = 0; i < count; ++i) Vec<T>::loadu(vectors + i * pixels.stride).store(pixels.pooled + i * L);
    lanes_to_rows(pixels.pooled, count, image + offset, task.channel_stride, lanes);
  });
}

template struct RoiPixelKernels<kIsa, float>;
template struct RoiPixelKernels<kIsa, double>;

}  // namespace mylib::cpu
