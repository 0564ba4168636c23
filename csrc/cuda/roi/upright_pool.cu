// The forward of roi_align. A block takes 64 channels of one piece (see upright.cuh), and reads the map in place.
//
// First, a thread for each row and each column of bins lists the pixels that it reads, each pixel once, with their
// weights. Then the block sums each bin's pixels, in one of two ways that keep a warp's loads adjacent: AlongChannels
// for a channels-last map, and AlongColumns for any other. The sums gather in shared memory, and leave in the order of
// the result. A list holds the pixels of 16 samples, so a bin with more samples along an axis takes several rounds.
#include <algorithm>

#include "cuda/roi/tile.cuh"
#include "cuda/roi/upright.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChannels = 64;
constexpr int kRoundSamples = 16;
constexpr int kQuad = 4;  // lists are read four taps at a time

template <typename G>
struct alignas(16) Tap {
  int64_t bytes;  // from the first row, or the first column
  G weight;
};

template <typename G>
struct TapLists {
  Tap<G> taps[kPieceSide][2 * kRoundSamples + kQuad];  // the spare ones move the next list to other banks
  int counts[kPieceSide];
  BinLine<G> lines[kPieceSide];  // here, to free registers while the lists are used

  // Lists one round's samples, with weights of 0 up to a whole quad. Returns whether samples are left.
  __device__ bool fill(int place, int round, int64_t pixel_bytes) {
    const BinLine<G> line = lines[place];
    const roi::Span all = line.samples_reading(0, line.extent);
    const int64_t first = all.begin + int64_t{round} * kRoundSamples, end = min(first + kRoundSamples, all.end);
    Tap<G>* list = taps[place];
    int count = 0;
    int32_t latest = -1, earlier = -1;
    line.for_each_tap({first, end}, [&](int32_t pixel, G weight) {
      if (pixel == latest || pixel == earlier) {
        list[count - (pixel == latest ? 1 : 2)].weight += weight;
      } else {
        list[count++] = {pixel * pixel_bytes, weight};
        earlier = latest, latest = pixel;
      }
    });
    counts[place] = count;
    for (; count % kQuad != 0; ++count) list[count] = {0, 0};
    return end < all.end;
  }
};

// What a block reads in one round.
template <typename T>
struct Round {
  const TapLists<Acc<T>>&rows, &columns;
  const T* origin;  // pixel (0, 0) of the block's first channel
  int64_t channel_stride;
  int channels, bin_rows;
};

// Adjacent threads take adjacent packs of N channels of one bin.
template <int N>
struct AlongChannels {
  // Calls put(channel, slot, sum).
  template <typename T, typename Put>
  __device__ static void sum(const Round<T>& round, Put&& put) {
    constexpr int kLanes = kChannels / N, kRowsAtOnce = 2;
    const int channel = threadIdx.x % kLanes * N;
    if (channel >= round.channels) return;
    const T* own = round.origin + channel * round.channel_stride;
#pragma unroll 1
    for (int slot = threadIdx.x / kLanes; slot < round.bin_rows * kPieceSide; slot += kThreads / kLanes) {
      const auto *down = round.rows.taps[slot / kPieceSide], *across = round.columns.taps[slot % kPieceSide];
      const int rows = round.rows.counts[slot / kPieceSide], columns = round.columns.counts[slot % kPieceSide];
      Pack<Acc<T>, N> sums{};
#pragma unroll 1
      for (int column = 0; column < columns; column += kQuad) {
#pragma unroll 1
        for (int row = 0; row < rows; row += kRowsAtOnce) {
          Stored<T, N> values[kRowsAtOnce * kQuad];
#pragma unroll
          for (int i = 0; i < kRowsAtOnce * kQuad; ++i) {
            const int y = row + i / kQuad, x = column + i % kQuad;
            values[i] =
                Stored<T, N>::read_only(plus_bytes(own, down[y].bytes + across[x].bytes), y < rows && x < columns);
          }
#pragma unroll
          for (int i = 0; i < kRowsAtOnce * kQuad; ++i) {
            add_scaled(sums, down[row + i / kQuad].weight * across[column + i % kQuad].weight, values[i].widened());
          }
        }
      }
#pragma unroll
      for (int i = 0; i < N; ++i) put(channel + i, slot, sums[i]);
    }
  }
};

// A warp takes a row of bins in four channels, with four lanes for each bin. A lane sums down one column of pixels at a
// time, so each load of the warp stays within one row of the map.
struct AlongColumns {
  template <typename T, typename Put>
  __device__ static void sum(const Round<T>& round, Put&& put) {
    using G = Acc<T>;
    const int bin_x = lane_index() / kQuad, member = lane_index() % kQuad, columns = round.columns.counts[bin_x];
#pragma unroll 1
    for (int channel = warp_index() * kQuad; channel < round.channels; channel += kThreads / kWarpSize * kQuad) {
      const T* planes[kQuad];  // past the last channel they repeat it, and their sums are not used
#pragma unroll
      for (int i = 0; i < kQuad; ++i)
        planes[i] = round.origin + min(channel + i, round.channels - 1) * round.channel_stride;
#pragma unroll 1
      for (int bin_y = 0; bin_y < round.bin_rows; ++bin_y) {
        Pack<G, kQuad> sums{};
#pragma unroll 1
        for (int column = member; column < columns; column += kQuad) {
          const Tap<G> across = round.columns.taps[bin_x][column];
          add_scaled(sums, across.weight,
                     sum_down(planes, across.bytes, round.rows.taps[bin_y], round.rows.counts[bin_y]));
        }
        const G low = fold(sums[0], sums[1], 1), high = fold(sums[2], sums[3], 1);
        put(channel + member, bin_y * kPieceSide + bin_x, fold(low, high, 2));
      }
    }
  }

 private:
  template <typename T, typename G>
  __device__ static Pack<G, kQuad> sum_down(const T* (&planes)[kQuad], int64_t column_bytes, const Tap<G>* down,
                                            int rows) {
    Pack<G, kQuad> sums{};
#pragma unroll 1
    for (int row = 0; row < rows; row += kQuad) {
      Stored<T, 1> values[kQuad][kQuad];
#pragma unroll
      for (int y = 0; y < kQuad; ++y) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          values[y][i] =
              Stored<T, 1>::read_only(plus_bytes(planes[i], column_bytes + down[row + y].bytes), row + y < rows);
        }
      }
#pragma unroll
      for (int y = 0; y < kQuad; ++y) {
#pragma unroll
        for (int i = 0; i < kQuad; ++i) sums[i] = fma(down[row + y].weight, values[y][i].widened()[0], sums[i]);
      }
    }
    return sums;
  }
};

template <typename T, typename Way>
__global__ void __launch_bounds__(kThreads, kTightBlocks<T>)
    pool_kernel(const __grid_constant__ Pooling pooling, Pieces pieces, int64_t tasks, T* output) {
  using G = Acc<T>;
  static_assert(kPieceSlots <= kTileBins);
  __shared__ SharedTile<G, kChannels> tile;
  __shared__ TapLists<G> lists[2];
  // Channels vary slowest, so that the blocks that run together share a part of the map that fits the L2 cache.
  for (int64_t task : block_stride(tasks)) {
    const int64_t slab = task / pieces.count, first_channel = slab * kChannels;
    const Piece piece = pieces.at(pooling, task - slab * pieces.count);
    const Region<G>& region = region_of<G>(pooling, piece.roi);
    const int channels = int(min(pooling.channels - first_channel, int64_t{kChannels}));

    const int slot = threadIdx.x % kPieceSlots, bin_rows = piece.bins.bottom - piece.bins.top;
    T* first = piece.has(slot) ? output + piece.in_pooled(pooling, first_channel, slot) : nullptr;

    const auto write = [&](auto value_of) {
      for (int channel = threadIdx.x / kPieceSlots; first && channel < channels; channel += kThreads / kPieceSlots) {
        first[channel * pooling.bins()] = narrow<T>(value_of(channel));
      }
    };
    if (region.map < 0) {
      write([&](int) { return pooled_without_map<G>(region.map); });
      continue;
    }

    const Map& map = pooling.maps[region.map];
    const T* origin =
        static_cast<const T*>(map.data) + region.image * map.image_stride + first_channel * map.channel_stride;
    const bool lists_taps = threadIdx.x < 2 * kPieceSide, is_column = threadIdx.x >= kPieceSide;
    const int place = threadIdx.x % kPieceSide;
    if (lists_taps) lists[is_column].lines[place] = BinLine<G>::of(region, map, piece, is_column, place);
    for (int row_round = 0, column_round = 0;;) {
      const int64_t pixel_bytes = (is_column ? map.column_stride : map.row_stride) * int64_t{sizeof(T)};
      const bool has_more =
          lists_taps && lists[is_column].fill(place, is_column ? column_round : row_round, pixel_bytes);
      const bool more_columns = __syncthreads_or(has_more && is_column), is_first = row_round + column_round == 0;
      Way::sum(
          Round<T>{lists[0], lists[1], origin, map.channel_stride, channels, bin_rows},
          [&](int channel, int bin, G sum) { tile.at(channel, bin) = is_first ? sum : tile.at(channel, bin) + sum; });
      const bool more_rows = __syncthreads_or(has_more && !is_column);
      if (!more_columns && !more_rows) break;
      row_round += !more_columns;
      column_round = more_columns ? column_round + 1 : 0;
    }
    write([&](int channel) { return tile.at(channel, slot); });
  }
}

}  // namespace

void pool_upright(Stream stream, const Pooling& pooling, void* output) {
  const Pieces pieces = Pieces::of(pooling);
  const int64_t tasks = pieces.count * ceil_div<int64_t>(pooling.channels, kChannels);
  dispatch_floating(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    constexpr int kPack = kWidestPack<T>;
    const auto is_packed = [&](const Map& map) {
      return map.channel_stride == 1 && is_aligned(map.data, 16) &&
             (pooling.channels | map.image_stride | map.row_stride | map.column_stride) % kPack == 0;
    };
    auto kernel = pooling.maps[0].channel_stride == 1 ? pool_kernel<T, AlongChannels<1>> : pool_kernel<T, AlongColumns>;
    if (std::all_of(pooling.maps, pooling.maps + pooling.map_count, is_packed))
      kernel = pool_kernel<T, AlongChannels<kPack>>;
    launch(kernel, stream, grid_for_blocks(stream, tasks, kThreads), pooling, pieces, tasks, static_cast<T*>(output));
  });
}

}  // namespace mylib::cuda
