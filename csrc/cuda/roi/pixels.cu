// The operators whose bins are windows of whole pixels.
#include "cuda/roi/tile.cuh"

namespace mylib::cuda {
namespace {

template <typename G>
constexpr int kTileChannels = 256 / sizeof(G);  // half as many as for samples, to leave room for the argmax

template <typename G>
__device__ void find_windows(const Pooling& pooling, const Task& task, const Region<G>& region, Window* windows) {
  for (int bin : thread_stride(task.bins)) {
    windows[bin] = footprint(region.pixels, one_bin(pooling, task.first_bin + bin), pooling.maps[0]);
  }
}

template <typename Visit>
__device__ void for_each_pixel(const Window& window, Visit&& visit) {
  for (int32_t y = window.top; y < window.bottom; ++y) {
#pragma unroll 2
    for (int32_t x = window.left; x < window.right; ++x) visit(y, x);
  }
}

template <typename T, bool kMaximum, bool kPacked>
__global__ void __launch_bounds__(kTileThreads)
    pool_kernel(const __grid_constant__ Pooling pooling, Tiling tiling, T* output, uint32_t* argmax) {
  using G = Acc<T>;
  __shared__ SharedTile<G, kTileChannels<G>> tile;
  __shared__ SharedTile<uint32_t, kMaximum ? kTileChannels<G> : 1> argmax_tile;
  __shared__ Window windows[kTileBins];
  const Map& map = pooling.maps[0];
  for (int64_t index : block_stride(tiling.tasks)) {
    const Task task = tiling.task(pooling, index);
    const Region<G>& region = region_of<G>(pooling, task.roi);
    if (region.map < 0) {
      fill_unplaced(pooling, task, region.map, output);
      if (argmax) for_each_pooled(pooling, task, [&](int, int, int64_t at) { argmax[at] = roi::kNoPixel; });
      continue;
    }
    find_windows(pooling, task, region, windows);
    __syncthreads();
    for_each_bin<T, kPacked>(pooling, task, map, region.image, [&](const auto& channels, int bin) {
      const Window window = windows[bin];
      Pack<G, kChannelsPerThread> results;
      Pack<uint32_t, kChannelsPerThread> places;
#pragma unroll
      for (int i = 0; i < kChannelsPerThread; ++i) {
        results[i] = kMaximum && window.area() > 0 ? G(roi::kLowestMaximum) : G(0);
        places[i] = roi::kNoPixel;
      }
      for_each_pixel(window, [&](int32_t y, int32_t x) {
        const auto values = channels.load(pixel_offset(map, y, x));
#pragma unroll
        for (int i = 0; i < kChannelsPerThread; ++i) {
          if (!kMaximum) {
            results[i] += values[i];
          } else if (values[i] > results[i]) {
            results[i] = values[i];
            places[i] = uint32_t(y) * uint32_t(map.width) + uint32_t(x);
          }
        }
      });
      if constexpr (kMaximum) {
        channels.write(argmax_tile, bin, places);
      } else if (window.area() > 0) {
#pragma unroll
        for (int i = 0; i < kChannelsPerThread; ++i) results[i] /= G(window.area());
      }
      channels.write(tile, bin, results);
    });
    __syncthreads();
    for_each_pooled(pooling, task, [&](int channel, int bin, int64_t at) {
      output[at] = narrow<T>(tile.at(channel, bin));
      if (kMaximum && argmax) argmax[at] = argmax_tile.at(channel, bin);
    });
  }
}

template <typename T>
__global__ void __launch_bounds__(kTileThreads)
    spread_average_kernel(const __grid_constant__ Pooling pooling, Tiling tiling, const T* grad) {
  using G = Acc<T>;
  __shared__ SharedTile<G, kTileChannels<G>> tile;
  __shared__ Window windows[kTileBins];
  const Map& map = pooling.maps[0];
  for (int64_t index : block_stride(tiling.tasks)) {
    const Task task = tiling.task(pooling, index);
    const Region<G>& region = region_of<G>(pooling, task.roi);
    if (region.map < 0) continue;
    find_windows(pooling, task, region, windows);
    for_each_pooled(pooling, task, [&](int channel, int bin, int64_t at) { tile.at(channel, bin) = widen(grad[at]); });
    __syncthreads();
    for_each_bin<G, false>(pooling, task, map, region.image, [&](const auto& channels, int bin) {
      const Window window = windows[bin];
      const auto values = channels.read(tile, bin);
      const G share = 1 / G(window.area());
      for_each_pixel(window, [&](int32_t y, int32_t x) { channels.add(pixel_offset(map, y, x), values, share); });
    });
    __syncthreads();
  }
}

// Calls visit(index in the pooled tensor, offset in the map or -1) for this thread's share of all tiles.
template <typename G, typename Visit>
__device__ void for_each_argmax(const Pooling& pooling, const Tiling& tiling, const uint32_t* argmax, Visit&& visit) {
  const Map& map = pooling.maps[0];
  for (int64_t index : block_stride(tiling.tasks)) {
    const Task task = tiling.task(pooling, index);
    const int64_t image = region_of<G>(pooling, task.roi).image;
    const int64_t origin = image * map.image_stride + task.first_channel * map.channel_stride;
    for_each_pooled(pooling, task, [&](int channel, int, int64_t at) {
      int32_t y, x;
      const bool found = find_argmax(argmax[at], map, y, x);
      visit(at, found ? origin + channel * map.channel_stride + pixel_offset(map, y, x) : -1);
    });
  }
}

template <typename T>
__global__ void gather_kernel(const __grid_constant__ Pooling pooling, Tiling tiling, const uint32_t* argmax,
                              T* output) {
  const T* input = static_cast<const T*>(pooling.maps[0].data);
  for_each_argmax<Acc<T>>(pooling, tiling, argmax,
                          [&](int64_t at, int64_t offset) { output[at] = offset < 0 ? narrow<T>(0) : input[offset]; });
}

template <typename T>
__global__ void scatter_kernel(const __grid_constant__ Pooling pooling, Tiling tiling, const uint32_t* argmax,
                               const T* grad) {
  auto* sums = static_cast<Acc<T>*>(pooling.maps[0].data);
  for_each_argmax<Acc<T>>(pooling, tiling, argmax, [&](int64_t at, int64_t offset) {
    if (offset >= 0) atomic_add(sums + offset, widen(grad[at]));
  });
}

// Calls body(T{}, grid, tiling).
template <typename Body>
void with_tiles(Stream stream, const Pooling& pooling, Body&& body) {
  dispatch_floating(pooling.dtype, [&](auto element) {
    const Tiling tiling = Tiling::of(pooling, kTileChannels<Acc<decltype(element)>>);
    body(element, grid_for_blocks(stream, tiling.tasks, kTileThreads), tiling);
  });
}

}  // namespace

void pool_pixels(Stream stream, const Pooling& pooling, void* output, uint32_t* argmax_or_null) {
  with_tiles(stream, pooling, [&](auto element, const Grid& grid, const Tiling& tiling) {
    using T = decltype(element);
    auto kernel = pooling.packed ? pool_kernel<T, true, true> : pool_kernel<T, true, false>;
    if (pooling.options.method == roi::Method::kAverage) kernel = pool_kernel<T, false, false>;
    launch(kernel, stream, grid, pooling, tiling, static_cast<T*>(output), argmax_or_null);
  });
}

void gather_argmax(Stream stream, const Pooling& pooling, const uint32_t* argmax, void* output) {
  with_tiles(stream, pooling, [&](auto element, const Grid& grid, const Tiling& tiling) {
    using T = decltype(element);
    launch(gather_kernel<T>, stream, grid, pooling, tiling, argmax, static_cast<T*>(output));
  });
}

void spread_average(Stream stream, const Pooling& pooling, const void* grad) {
  with_tiles(stream, pooling, [&](auto element, const Grid& grid, const Tiling& tiling) {
    using T = decltype(element);
    launch(spread_average_kernel<T>, stream, grid, pooling, tiling, static_cast<const T*>(grad));
  });
}

void spread_argmax(Stream stream, const Pooling& pooling, const void* grad, const uint32_t* argmax) {
  with_tiles(stream, pooling, [&](auto element, const Grid& grid, const Tiling& tiling) {
    using T = decltype(element);
    launch(scatter_kernel<T>, stream, grid, pooling, tiling, argmax, static_cast<const T*>(grad));
  });
}

}  // namespace mylib::cuda
