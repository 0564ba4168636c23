// Masks and images have too few channels to fill a tile's threads or to repay its table of samples. So a thread takes
// one bin, with all its channels. Adjacent threads take adjacent bins, whose pixels and results lie close together.
#include "cuda/roi/region.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 128;

// Entry `index` of [RoIs, bins].
template <typename G>
struct Bin {
  const Pooling& pooling;
  int64_t roi;
  int number;

  __device__ Bin(const Pooling& pooling, int64_t index)
      : pooling(pooling), roi(index / pooling.bins()), number(int(index - roi * pooling.bins())) {}

  __device__ const Region<G>& region() const { return region_of<G>(pooling, roi); }
  __device__ int64_t in_pooled(int channel) const {
    return (roi * pooling.channels + channel) * pooling.bins() + number;
  }

  // Calls visit(channel, element of the map, weight) for each tap of each sample.
  template <typename T, typename Visit>
  __device__ void for_each_tap(Visit&& visit) const {
    const roi::RotatedGrid<G>& grid = region().samples;
    const Map& map = pooling.maps[region().map];
    const bool sensitive = pooling.options.position_sensitive;
    const int64_t stride = sensitive ? map.channel_stride * pooling.bins() : map.channel_stride;
    T* origin =
        static_cast<T*>(map.data) + region().image * map.image_stride + (sensitive ? number : 0) * map.channel_stride;
    SampleCursor<G> cursor;
    for (cursor.start(grid, map, one_bin(pooling, number), 0); cursor.has_sample(); cursor.advance(grid, map, 1)) {
      const Sample<G> sample = cursor.sample(grid, map);
      if (sample.y < 0) continue;
      sample.for_each_tap(map, [&](int32_t y, int32_t x, G weight) {
        T* pixel = origin + pixel_offset(map, y, x);
#pragma unroll
        for (int channel = 0; channel < kFewChannels; ++channel) {
          if (channel < pooling.channels) visit(channel, pixel[channel * stride], weight);
        }
      });
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 4) pool_few_kernel(const __grid_constant__ Pooling pooling, T* output) {
  using G = Acc<T>;
  for (int64_t index : grid_stride(pooling.rois * pooling.bins())) {
    const Bin<G> bin(pooling, index);
    const int32_t map = bin.region().map;
    G sums[kFewChannels] = {};
    if (map >= 0) {
      bin.template for_each_tap<const T>(
          [&](int channel, const T& value, G weight) { sums[channel] = fma(weight, widen(value), sums[channel]); });
    }
    const G share = map >= 0 ? share_of_a_sample(bin.region().samples) : G(0);
#pragma unroll
    for (int channel = 0; channel < kFewChannels; ++channel) {
      if (channel >= pooling.channels) continue;
      output[bin.in_pooled(channel)] = narrow<T>(map >= 0 ? sums[channel] * share : pooled_without_map<G>(map));
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 4)
    spread_few_kernel(const __grid_constant__ Pooling pooling, const T* grad) {
  using G = Acc<T>;
  for (int64_t index : grid_stride(pooling.rois * pooling.bins())) {
    const Bin<G> bin(pooling, index);
    if (bin.region().map < 0) continue;
    const G share = share_of_a_sample(bin.region().samples);
    G values[kFewChannels] = {};
#pragma unroll
    for (int channel = 0; channel < kFewChannels; ++channel) {
      if (channel < pooling.channels) values[channel] = widen(grad[bin.in_pooled(channel)]) * share;
    }
    bin.template for_each_tap<G>([&](int channel, G& sum, G weight) { atomic_add(&sum, values[channel] * weight); });
  }
}

Grid grid_of(Stream stream, const Pooling& pooling) {
  return grid_for_threads(stream, pooling.channels > 0 ? pooling.rois * pooling.bins() : 0, kThreads);
}

}  // namespace

void pool_few_channels(Stream stream, const Pooling& pooling, void* output) {
  dispatch_floating(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    launch(pool_few_kernel<T>, stream, grid_of(stream, pooling), pooling, static_cast<T*>(output));
  });
}

void spread_few_channels(Stream stream, const Pooling& pooling, const void* grad) {
  dispatch_floating(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    launch(spread_few_kernel<T>, stream, grid_of(stream, pooling), pooling, static_cast<const T*>(grad));
  });
}

}  // namespace mylib::cuda
