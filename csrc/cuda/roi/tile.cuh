// A block's task is a tile of one RoI's result: some bins of some channels.
//
// Next to a channels-last map, adjacent threads must take adjacent channels; next to the pooled tensor, adjacent bins.
// The tile passes through shared memory in between, so that both sides are coalesced.
#pragma once

#include "cuda/roi/region.cuh"

namespace mylib::cuda {

constexpr int kTileThreads = 256;
constexpr int kTileBins = 64;

struct Task {
  int64_t roi, first_channel;
  int channels, first_bin, bins;
};

struct Tiling {
  int channels, bins;  // in a whole tile
  int bin_tiles;
  int64_t tasks;

  static Tiling of(const Pooling& pooling, int channels) {
    const int bin_tiles = ceil_div(pooling.bins(), kTileBins);
    const int64_t tasks = ceil_div<int64_t>(pooling.channels, channels) * pooling.rois * bin_tiles;
    return {channels, bin_tiles > 0 ? ceil_div(pooling.bins(), bin_tiles) : 0, bin_tiles, tasks};
  }

  // Channels vary slowest, so that the blocks that run together share a part of the map that fits the L2 cache.
  __device__ Task task(const Pooling& pooling, int64_t index) const {
    const int64_t line = index / bin_tiles, slab = line / pooling.rois;
    const int first_bin = int(index - line * bin_tiles) * bins;
    const int64_t channels_left = pooling.channels - slab * channels;
    return {line - slab * pooling.rois, slab * channels, channels_left < channels ? int(channels_left) : channels,
            first_bin, min(bins, pooling.bins() - first_bin)};
  }
};

template <typename V, int kChannels>
struct SharedTile {
  V cells[kChannels * (kTileBins + 1) + kChannels / kWarpSize];

  // Padded so that a warp meets no bank twice, whether it goes along bins, channels or every fourth channel.
  __device__ V& at(int channel, int bin) { return cells[channel * (kTileBins + 1) + channel / kWarpSize + bin]; }
};

// Deals the cells of a rows × columns table out to the block, adjacent threads taking adjacent columns.
template <typename Visit>
__device__ void for_each_cell(int rows, int columns, Visit&& visit) {
  const int row_step = kTileThreads / columns, column_step = kTileThreads % columns;
  for (int row = threadIdx.x / columns, column = threadIdx.x % columns; row < rows; row += row_step) {
    visit(row, column);
    column += column_step;
    if (column >= columns) column -= columns, ++row;
  }
}

// Calls visit(channel, bin, index in the pooled tensor) for this thread's share of the tile.
template <typename Visit>
__device__ void for_each_pooled(const Pooling& pooling, const Task& task, Visit&& visit) {
  const int64_t first = (task.roi * pooling.channels + task.first_channel) * pooling.bins() + task.first_bin;
  for_each_cell(task.channels, task.bins,
                [&](int channel, int bin) { visit(channel, bin, first + int64_t{channel} * pooling.bins() + bin); });
}

// The result of a box that has no map.
template <typename T>
__device__ void fill_unplaced(const Pooling& pooling, const Task& task, int32_t map, T* output) {
  const T value = narrow<T>(pooled_without_map<Acc<T>>(map));
  for_each_pooled(pooling, task, [&](int, int, int64_t index) { output[index] = value; });
}

// The channels of a map that one thread reads or adds to for one bin: adjacent ones if kPacked, else ones far enough
// apart that adjacent threads have adjacent channels.
template <typename T, bool kPacked>
struct Channels {
  using Values = Pack<Acc<T>, kChannelsPerThread>;

  T* origin;       // pixel (0, 0) of the first
  int64_t stride;  // from one to the next
  int first, step, tile_channels;

  __device__ int in_tile(int i) const { return first + i * step; }
  __device__ bool has(int i) const { return kPacked || in_tile(i) < tile_channels; }

  __device__ Values load(int64_t pixel) const {
    if constexpr (kPacked) {
      return load_pack<kChannelsPerThread>(origin + pixel);
    } else {
      Values values;
#pragma unroll
      for (int i = 0; i < kChannelsPerThread; ++i) values[i] = has(i) ? widen(origin[pixel + i * stride]) : 0;
      return values;
    }
  }

  __device__ void add(int64_t pixel, const Values& values, Acc<T> weight) const {
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; ++i) {
      if (has(i)) atomic_add(origin + pixel + i * stride, values[i] * weight);
    }
  }

  template <typename Tile>
  __device__ Values read(Tile& tile, int bin) const {
    Values values;
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; ++i) values[i] = has(i) ? tile.at(in_tile(i), bin) : 0;
    return values;
  }

  template <typename Tile, typename V>
  __device__ void write(Tile& tile, int bin, const Pack<V, kChannelsPerThread>& values) const {
#pragma unroll
    for (int i = 0; i < kChannelsPerThread; ++i) {
      if (has(i)) tile.at(in_tile(i), bin) = values[i];
    }
  }
};

// Calls visit(Channels, bin) for this thread's share of the tile, which is the same in every call.
template <typename T, bool kPacked, typename Visit>
__device__ void for_each_bin(const Pooling& pooling, const Task& task, const Map& map, int64_t image, Visit&& visit) {
  const bool sensitive = pooling.options.position_sensitive;
  const int64_t bin_stride = sensitive ? map.channel_stride : 0;
  const int64_t stride = sensitive ? map.channel_stride * pooling.bins() : map.channel_stride;
  T* origin =
      static_cast<T*>(map.data) + image * map.image_stride + task.first_channel * stride + task.first_bin * bin_stride;
  const int groups = ceil_div(task.channels, kChannelsPerThread), step = kPacked ? 1 : groups;
  const bool along_channels = kPacked || stride == 1;
  for_each_cell(along_channels ? task.bins : groups, along_channels ? groups : task.bins, [&](int row, int column) {
    const int bin = along_channels ? row : column;
    const int first = (along_channels ? column : row) * (kPacked ? kChannelsPerThread : 1);
    visit(Channels<T, kPacked>{origin + first * stride + bin * bin_stride, step * stride, first, step, task.channels},
          bin);
  });
}

}  // namespace mylib::cuda
