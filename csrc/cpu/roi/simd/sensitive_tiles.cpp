// Pools planar features for the position-sensitive operators, when the boxes cover the map densely.
//
// Each bin has a plane of its own for each channel. Those planes are transposed into a tile, which has the channels of
// a pixel side by side and stays in the cache. Every box's bin is then a sum of whole vectors. The backward sums into
// the tile, and transposes it back.
#include <algorithm>

#include "cpu/roi/simd/kernels.h"
#include "cpu/roi/simd/reducers.h"

namespace mylib::cpu {
namespace {

template <typename T>
class BinTile {
  static constexpr int64_t L = kLanes<T>;

 public:
  BinTile(const RoiTask<T>& task, Workspace<T>& workspace)
      : task_(task),
        vectors_(ceil_div(task.channel_count(), L)),
        pixels_(task.height * task.width),
        bins_(task.bins.end - task.bins.begin),
        tile_(workspace.reserve((pixels_ + task.rois.size() * bins_) * vectors_ * L)),
        pooled_(tile_ + pixels_ * vectors_ * L) {}

  template <typename Stored>
  void fill(const Stored* image, int64_t bin) const {
    for_each_vector(bin, [&](int64_t offset, int64_t lanes, T* vectors) {
      rows_to_lanes(image + offset, plane_stride(), lanes, vectors, L, pixels_);
    });
  }

  void clear() const { std::fill(tile_, pooled_, T(0)); }

  void write_back(T* image, int64_t bin) const {
    for_each_vector(bin, [&](int64_t offset, int64_t lanes, const T* vectors) {
      lanes_to_rows(vectors, pixels_, image + offset, plane_stride(), lanes);
    });
  }

  // Calls `move(vectors, count, offset, lane_stride, lanes)` on each box's stretches of the pooled tensor.
  template <typename Move>
  void for_each_stretch(Move move) const {
    T* vectors = pooled_;
    for (const RoiTaps<T>& roi : task_.rois) {
      for (int64_t channel = task_.channels.begin; channel < task_.channels.end; channel += L, vectors += bins_ * L) {
        move(vectors, bins_, task_.pooled_offset(roi, channel) + task_.bins.begin, task_.bin_count(),
             std::min(L, task_.channels.end - channel));
      }
    }
  }

  // Calls `visit(Count<N>(), taps, tile, stride there, pooled, stride there)` on groups of N vectors of each box's bin.
  template <typename Visit>
  C10_NOINLINE void for_each_box(int64_t bin, Visit visit) const {
    const int64_t row = bin / task_.columns, column = task_.rows + bin % task_.columns;
    const auto take = [&](auto n, int64_t first) {
      T* pooled = pooled_ + (first * bins_ + bin - task_.bins.begin) * L;
      for (const RoiTaps<T>& roi : task_.rois) {
        const BinTaps<T> taps{roi.list(row), roi.list(column), uint32_t(task_.width)};
        visit(n, taps, tile_ + first * pixels_ * L, pixels_ * L, pooled, bins_ * L);
        pooled += vectors_ * bins_ * L;
      }
    };
    for (int64_t first = 0; first < vectors_;) {
      const int64_t left = kLargestGroup > 1 ? std::min<int64_t>(vectors_ - first, 4) : 1;
      if constexpr (kLargestGroup > 1) {
        if (left == 4) take(Count<4>(), first);
        if (left == 3) take(Count<3>(), first);
        if (left == 2) take(Count<2>(), first);
      }
      if (left == 1) take(Count<1>(), first);
      first += left;
    }
  }

 private:
  int64_t plane_stride() const { return task_.channel_stride * task_.bin_count(); }

  // Calls `move(offset in the image, lanes, part of the tile)` for each vector of channels.
  template <typename Move>
  void for_each_vector(int64_t bin, Move move) const {
    for (int64_t i = 0; i < vectors_; ++i) {
      const int64_t channel = task_.channels.begin + i * L;
      move(channel * plane_stride() + bin * task_.channel_stride, std::min(L, task_.channels.end - channel),
           tile_ + i * pixels_ * L);
    }
  }

  const RoiTask<T>& task_;
  const int64_t vectors_, pixels_, bins_;
  T *const tile_, *const pooled_;  // [vectors, pixels] and [boxes, vectors, bins]
};

}  // namespace

template <Isa isa, typename T>
void RoiSensitiveTileKernels<isa, T>::pool(const RoiTask<T>& task, Workspace<T>& workspace) {
  const BinTile<T> tile(task, workspace);
  const Sum<T> sum;
  for (int64_t bin = task.bins.begin; bin < task.bins.end; ++bin) {
    with_stored_type<T>(task.dtype,
                        [&](auto stored) { tile.fill(static_cast<const decltype(stored)*>(task.image), bin); });
    tile.for_each_box(bin,
                      [&](auto n, BinTaps<T> taps, const T* pixels, int64_t stride, T* pooled, int64_t pooled_stride) {
                        reduce<n()>(sum, taps, pooled, pooled_stride, [&](auto& state, Tap<T> tap, int i) {
                          sum.add(state, Vec<T>::loadu(pixels + tap.index * kLanes<T> + i * stride), tap);
                        });
                      });
  }
  tile.for_each_stretch([&](auto... stretch) { write_pooled(task, sum, stretch...); });
}

template <Isa isa, typename T>
void RoiSensitiveTileKernels<isa, T>::spread(const RoiTask<T>& task, Workspace<T>& workspace) {
  const BinTile<T> tile(task, workspace);
  T* const image = static_cast<T*>(task.image);
  tile.for_each_stretch([&](auto... stretch) { read_pooled(task, stretch...); });
  for (int64_t bin = task.bins.begin; bin < task.bins.end; ++bin) {
    task.adds ? tile.fill(image, bin) : tile.clear();
    tile.for_each_box(bin, [](auto n, BinTaps<T> taps, T* pixels, int64_t stride, const T* grad, int64_t grad_stride) {
      spread_over<n()>(taps, grad, grad_stride, pixels, stride, kLanes<T>);
    });
    tile.write_back(image, bin);
  }
}

#if !defined(CPU_CAPABILITY_AVX512)  // see kPlaneIsa
template struct RoiSensitiveTileKernels<kIsa, float>;
template struct RoiSensitiveTileKernels<kIsa, double>;
#endif

}  // namespace mylib::cpu
