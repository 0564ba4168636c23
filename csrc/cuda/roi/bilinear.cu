// Rotated and position-sensitive boxes, which go sample by sample. A block works out each sample of its tile once, into
// a table that all the tile's channels then use.
#include "cuda/roi/tile.cuh"

namespace mylib::cuda {
namespace {

template <typename G>
constexpr int kTileChannels = sizeof(G) == 4 ? 128 : 32;

// On one multiprocessor. Left to choose, ptxas spills registers to fit one more.
template <typename T>
constexpr int kBlocksAtOnce = sizeof(T) == 8 ? 2 : 3;

template <typename G>
struct SampleTable {
  Sample<G> samples[kTileThreads];
  SampleCursor<G> cursors[kTileThreads];  // here, to free registers while the table is used
};

// The table has a slot for each thread. Calls use(slots for each bin, whether this is the first round) each time it is
// filled, until the bins have no more samples; there is a barrier before and after each call.
template <typename G, typename Use>
__device__ void for_each_round(const Pooling& pooling, const Task& task, const roi::RotatedGrid<G>& grid,
                               const Map& map, SampleTable<G>& table, Use&& use) {
  const int slots = int(roi::clamped(grid.rows.grid * grid.columns.grid, G(1), G(kTileThreads / task.bins)));
  const bool has_slot = int(threadIdx.x) < slots * task.bins;
  SampleCursor<G>& cursor = table.cursors[threadIdx.x];
  if (has_slot) cursor.start(grid, map, one_bin(pooling, task.first_bin + threadIdx.x / slots), threadIdx.x % slots);
  bool first_round = true;
  do {
    if (has_slot) {
      table.samples[threadIdx.x] = cursor.sample(grid, map);
      cursor.advance(grid, map, slots);
    }
    __syncthreads();
    use(slots, first_round);
    first_round = false;
  } while (__syncthreads_or(has_slot && cursor.has_sample()));
}

// Calls visit(pixel's offset, weight) for each tap of a bin's samples in the table.
template <typename G, typename Visit>
__device__ void for_each_tap(const Sample<G>* samples, int count, const Map& map, Visit&& visit) {
#pragma unroll 1
  for (int slot = 0; slot < count; ++slot) {
    const Sample<G> sample = samples[slot];
    if (sample.y < 0) continue;
    sample.for_each_tap(map, [&](int32_t y, int32_t x, G weight) { visit(pixel_offset(map, y, x), weight); });
  }
}

template <typename T, bool kPacked>
__global__ void __launch_bounds__(kTileThreads, kPacked ? kBlocksAtOnce<T> : 2)
    pool_kernel(const __grid_constant__ Pooling pooling, Tiling tiling, T* output) {
  using G = Acc<T>;
  __shared__ SharedTile<G, kTileChannels<G>> tile;
  __shared__ SampleTable<G> table;
  for (int64_t index : block_stride(tiling.tasks)) {
    const Task task = tiling.task(pooling, index);
    const Region<G>& region = region_of<G>(pooling, task.roi);
    if (region.map < 0) {
      fill_unplaced(pooling, task, region.map, output);
      continue;
    }
    const Map& map = pooling.maps[region.map];
    for_each_round(pooling, task, region.samples, map, table, [&](int slots, bool first_round) {
      for_each_bin<T, kPacked>(pooling, task, map, region.image, [&](const auto& channels, int bin) {
        Pack<G, kChannelsPerThread> sums{};
        if (!first_round) sums = channels.read(tile, bin);
        for_each_tap(table.samples + bin * slots, slots, map, [&](int64_t pixel, G weight) {
          const auto values = channels.load(pixel);
#pragma unroll
          for (int i = 0; i < kChannelsPerThread; ++i) sums[i] = fma(weight, values[i], sums[i]);
        });
        channels.write(tile, bin, sums);
      });
    });
    const G share = share_of_a_sample(region.samples);
    for_each_pooled(pooling, task,
                    [&](int channel, int bin, int64_t at) { output[at] = narrow<T>(tile.at(channel, bin) * share); });
  }
}

template <typename T>
__global__ void __launch_bounds__(kTileThreads, kBlocksAtOnce<T>)
    spread_kernel(const __grid_constant__ Pooling pooling, Tiling tiling, const T* grad) {
  using G = Acc<T>;
  __shared__ SharedTile<G, kTileChannels<G>> tile;
  __shared__ SampleTable<G> table;
  for (int64_t index : block_stride(tiling.tasks)) {
    const Task task = tiling.task(pooling, index);
    const Region<G>& region = region_of<G>(pooling, task.roi);
    if (region.map < 0) continue;
    const Map& map = pooling.maps[region.map];
    const G share = share_of_a_sample(region.samples);
    for_each_pooled(pooling, task,
                    [&](int channel, int bin, int64_t at) { tile.at(channel, bin) = widen(grad[at]) * share; });
    for_each_round(pooling, task, region.samples, map, table, [&](int slots, bool) {
      for_each_bin<G, false>(pooling, task, map, region.image, [&](const auto& channels, int bin) {
        const auto values = channels.read(tile, bin);
        for_each_tap(table.samples + bin * slots, slots, map,
                     [&](int64_t pixel, G weight) { channels.add(pixel, values, weight); });
      });
    });
  }
}

}  // namespace

void pool_bilinear(Stream stream, const Pooling& pooling, void* output) {
  dispatch_floating(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    const Tiling tiling = Tiling::of(pooling, kTileChannels<Acc<T>>);
    const auto kernel = pooling.packed ? pool_kernel<T, true> : pool_kernel<T, false>;
    launch(kernel, stream, grid_for_blocks(stream, tiling.tasks, kTileThreads), pooling, tiling,
           static_cast<T*>(output));
  });
}

void spread_bilinear(Stream stream, const Pooling& pooling, const void* grad) {
  dispatch_floating(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    const Tiling tiling = Tiling::of(pooling, kTileChannels<Acc<T>>);
    launch(spread_kernel<T>, stream, grid_for_blocks(stream, tiling.tasks, kTileThreads), pooling, tiling,
           static_cast<const T*>(grad));
  });
}

}  // namespace mylib::cuda
