// The deterministic backward of the operators that otherwise use atomics.
//
// A block is one warp, which owns a patch of the gradient: 8 × 8 pixels, and a channel for each lane. It goes through
// the RoIs, bins and samples that touch the patch in their order, summing in shared memory, and writes the patch once.
// So it needs no atomics, and no buffer beyond the regions.
#include "cuda/base/collective.cuh"
#include "cuda/roi/region.cuh"

namespace mylib::cuda {
namespace {

constexpr int kPatchSide = 8;
constexpr int kPatchPixels = kPatchSide * kPatchSide;

struct Patch {
  int32_t map;
  Window window;
  int64_t image, first_channel;  // the channel is one of the pooled tensor
  int first_bin, bins;           // a position-sensitive channel has one bin
};

MYLIB_HOST_DEVICE int64_t patches_in(const Pooling& pooling, const Map& map) {
  const int64_t places = int64_t{ceil_div(map.height, kPatchSide)} * ceil_div(map.width, kPatchSide);
  const int64_t groups = ceil_div<int64_t>(pooling.channels, kWarpSize);
  return places * pooling.images * groups * (pooling.options.position_sensitive ? pooling.bins() : 1);
}

__device__ Patch find_patch(const Pooling& pooling, int64_t index) {
  Patch patch{};
  while (index >= patches_in(pooling, pooling.maps[patch.map])) index -= patches_in(pooling, pooling.maps[patch.map++]);
  const auto next_digit = [&](int64_t base) {
    const int64_t digit = index % base;
    index /= base;
    return digit;
  };
  const Map& map = pooling.maps[patch.map];
  const auto left = int32_t(next_digit(ceil_div(map.width, kPatchSide))) * kPatchSide;
  const auto top = int32_t(next_digit(ceil_div(map.height, kPatchSide))) * kPatchSide;
  patch.window = {top, min(top + kPatchSide, map.height), left, min(left + kPatchSide, map.width)};
  patch.image = next_digit(pooling.images);
  patch.first_bin = pooling.options.position_sensitive ? int(next_digit(pooling.bins())) : 0;
  patch.bins = pooling.options.position_sensitive ? 1 : pooling.bins();
  patch.first_channel = index * kWarpSize;
  return patch;
}

// Calls visit(lane), on the whole warp, for each lane whose predicate holds, lowest first.
template <typename Visit>
__device__ void for_each_vote(bool predicate, Visit&& visit) {
  for (unsigned votes = __ballot_sync(kFullWarp, predicate); votes != 0; votes &= votes - 1) visit(__ffs(votes) - 1);
}

// The same for each index below `count` that passes the test, which lanes try side by side.
template <typename Index, typename Test, typename Visit>
__device__ void for_each_passing(Index count, Test&& test, Visit&& visit) {
  for (Index first = 0; first < count; first += kWarpSize) {
    const Index mine = first + lane_index();
    for_each_vote(mine < count && test(mine), [&](int lane) { visit(first + lane); });
  }
}

// A source says which bins of a region may touch a window, and calls add(y, x, weight) for the taps of one.
struct FromSamples {
  template <typename G>
  static __device__ bool touches(const Region<G>& region, const Map& map, const Window& bin, const Window& window) {
    return footprint(region.samples, bin, map).meets(window);
  }

  template <typename G, typename Add>
  static __device__ void spread(const Region<G>& region, const Map& map, const Window& bin, const Window& window,
                                uint32_t, Add&& add) {
    const G share = share_of_a_sample(region.samples);
    const Window reaching{max(window.top - 1, 0), window.bottom, window.left - 1, window.right};
    SampleCursor<G> cursor;
    cursor.start(region.samples, map, bin, lane_index());
    while (__any_sync(kFullWarp, cursor.has_sample())) {
      const Sample<G> mine = cursor.sample(region.samples, map);
      cursor.advance(region.samples, map, kWarpSize);
      for_each_vote(reaching.holds(mine.y, mine.x), [&](int lane) {
        const Sample<G> sample{__shfl_sync(kFullWarp, mine.y, lane), __shfl_sync(kFullWarp, mine.x, lane),
                               __shfl_sync(kFullWarp, mine.lower_weight, lane),
                               __shfl_sync(kFullWarp, mine.right_weight, lane)};
        sample.for_each_tap(map, [&](int32_t y, int32_t x, G weight) { add(y, x, weight * share); });
      });
    }
  }
};

struct FromAverage {
  template <typename G>
  static __device__ bool touches(const Region<G>& region, const Map& map, const Window& bin, const Window& window) {
    return footprint(region.pixels, bin, map).meets(window);
  }

  template <typename G, typename Add>
  static __device__ void spread(const Region<G>& region, const Map& map, const Window& bin, const Window& window,
                                uint32_t, Add&& add) {
    const Window pixels = footprint(region.pixels, bin, map), part = pixels.within(window);
    const G share = 1 / G(pixels.area());
    for (int32_t y = part.top; y < part.bottom; ++y) {
      for (int32_t x = part.left; x < part.right; ++x) add(y, x, share);
    }
  }
};

struct FromArgmax {
  template <typename G>
  static __device__ bool touches(const Region<G>&, const Map&, const Window&, const Window&) {
    return true;
  }

  template <typename G, typename Add>
  static __device__ void spread(const Region<G>&, const Map& map, const Window&, const Window&, uint32_t argmax,
                                Add&& add) {
    int32_t y, x;
    if (find_argmax(argmax, map, y, x)) add(y, x, G(1));
  }
};

// roi_pool's backward is given no scale, so the window of a region comes from its argmax.
template <typename G>
__global__ void bound_argmax_kernel(const __grid_constant__ Pooling pooling, const uint32_t* argmax) {
  const Map& map = pooling.maps[0];
  const auto cover = [](const Window& a, const Window& b) {
    return Window{min(a.top, b.top), max(a.bottom, b.bottom), min(a.left, b.left), max(a.right, b.right)};
  };
  const int64_t count = pooling.channels * pooling.bins();
  for (int64_t roi : block_stride(pooling.rois)) {
    Window window{map.height, 0, map.width, 0};
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) {
      int32_t y, x;
      if (find_argmax(argmax[roi * count + i], map, y, x)) window = cover(window, {y, y + 1, x, x + 1});
    }
    window = block_reduce(window, cover);
    if (threadIdx.x == 0) {
      region_of<G>(pooling, roi).window = window;
      region_of<G>(pooling, roi).map = 0;
    }
  }
}

template <typename T>
__device__ void write_patch(const Pooling& pooling, const Patch& patch, const Acc<T> (*sums)[kWarpSize + 1]) {
  const Map& map = pooling.maps[patch.map];
  const int64_t stride = map.channel_stride * (pooling.options.position_sensitive ? pooling.bins() : 1);
  T* origin = static_cast<T*>(map.data) + patch.image * map.image_stride + patch.first_bin * map.channel_stride;
  for (int i : thread_stride(kPatchPixels * kWarpSize)) {
    const int pixel = stride == 1 ? i / kWarpSize : i % kPatchPixels;
    const int lane = stride == 1 ? i % kWarpSize : i / kPatchPixels;
    const int32_t y = patch.window.top + pixel / kPatchSide, x = patch.window.left + pixel % kPatchSide;
    if (patch.first_channel + lane < pooling.channels && patch.window.holds(y, x)) {
      origin[(patch.first_channel + lane) * stride + pixel_offset(map, y, x)] = narrow<T>(sums[pixel][lane]);
    }
  }
}

template <typename T, typename Source>
__global__ void ordered_kernel(const __grid_constant__ Pooling pooling, int64_t patches, const T* grad,
                               const uint32_t* argmax) {
  using G = Acc<T>;
  __shared__ G sums[kPatchPixels][kWarpSize + 1];
  for (int64_t index : block_stride(patches)) {
    const Patch patch = find_patch(pooling, index);
    const Window window = patch.window;
    const Map& map = pooling.maps[patch.map];
    // A spare lane repeats the last channel: it is needed for the votes, and its sums are not written.
    const int64_t channel = min(patch.first_channel + lane_index(), pooling.channels - 1);
    for (int pixel = 0; pixel < kPatchPixels; ++pixel) sums[pixel][lane_index()] = 0;

    const auto roi_touches = [&](int64_t roi) {
      const Region<G>& region = region_of<G>(pooling, roi);
      return region.map == patch.map && region.image == patch.image && region.window.meets(window);
    };
    for_each_passing(pooling.rois, roi_touches, [&](int64_t roi) {
      const Region<G>& region = region_of<G>(pooling, roi);
      const auto bin_at = [&](int i) { return one_bin(pooling, patch.first_bin + i); };
      const auto bin_touches = [&](int i) { return Source::touches(region, map, bin_at(i), window); };
      for_each_passing(patch.bins, bin_touches, [&](int i) {
        const int64_t at = (roi * pooling.channels + channel) * pooling.bins() + patch.first_bin + i;
        const G value = widen(grad[at]);
        Source::spread(region, map, bin_at(i), window, argmax ? argmax[at] : 0, [&](int32_t y, int32_t x, G weight) {
          if (!window.holds(y, x)) return;
          G& sum = sums[(y - window.top) * kPatchSide + (x - window.left)][lane_index()];
          sum = fma(weight, value, sum);
        });
      });
    });
    __syncthreads();
    write_patch<T>(pooling, patch, sums);
    __syncthreads();
  }
}

}  // namespace

void spread_in_order(Stream stream, const Pooling& pooling, const void* grad, const uint32_t* argmax_or_null) {
  int64_t patches = 0;
  for (int map = 0; map < pooling.map_count; ++map) patches += patches_in(pooling, pooling.maps[map]);
  dispatch_floating(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    auto kernel = ordered_kernel<T, FromSamples>;
    if (pooling.options.method == roi::Method::kAverage) kernel = ordered_kernel<T, FromAverage>;
    if (pooling.options.method == roi::Method::kMaximum) {
      kernel = ordered_kernel<T, FromArgmax>;
      launch(bound_argmax_kernel<Acc<T>>, stream, grid_for_blocks(stream, pooling.rois, 256), pooling, argmax_or_null);
    }
    launch(kernel, stream, grid_for_blocks(stream, patches, kWarpSize), pooling, patches, static_cast<const T*>(grad),
           argmax_or_null);
  });
}

}  // namespace mylib::cuda
