// The backward of roi_align. A block owns a tile of a map's gradient: 16 × 16 pixels in 32 channels (16 in float64). It
// adds up the pieces (see upright.cuh) that touch the tile, in their order and in registers, and writes the tile once,
// in its final dtype and layout. So nothing is zeroed or added atomically, and every run gives the same bits.
//
// A first kernel sorts the pieces into sets, with a bit for each piece: by their map, by the rows of tiles that they
// touch, and by the columns. The pieces of a tile are the intersection of its sets.
//
// The block takes four pieces at a time. It copies their gradients to shared memory, while two warps work out the
// weights that their bins give to the tile's rows and columns. Each thread then sums eight rows of one column, for 16
// bytes of channels.
#include "cuda/base/warp_tasks.cuh"
#include "cuda/roi/upright.cuh"

namespace mylib::cuda {
namespace {

constexpr int kSide = 16, kStrip = 8;  // the pixels along a tile, and the rows of one thread
constexpr int kGroups = 8;             // threads for one pixel, each with a pack of channels
constexpr int kThreads = kSide / kStrip * kSide * kGroups;
constexpr int kBatch = kWarpSize / kPieceSide;  // pieces at a time: a warp has a lane for each row of their bins
static_assert(kBatch * kPieceSlots == kThreads);

template <typename G>
constexpr int kTileChannels = kGroups * kWidestPack<G>;

template <typename G>
using Group = Pack<G, kWidestPack<G>>;

struct Tile {
  int64_t image, first_channel;
  int32_t map, top, left;
};

// There are four kinds of set, and 32 sets of each. Two kinds go by two digits of a number for the map and the image.
// Numbers and tiles beyond these wrap around, so that the sets take 16 bytes for each piece, whatever the maps.
struct Sets {
  static constexpr int kKinds = 4;

  unsigned* bits;  // [kind, set, word]
  int64_t words;
  bool wrap;  // an intersection may then hold pieces of other tiles

  __device__ static int map_digit(const Pooling& pooling, int64_t image, int32_t map, int digit) {
    return int((image * pooling.map_count + map) >> (5 * digit)) & 31;
  }

  __device__ unsigned& at(int kind, int set, int64_t word) const { return bits[(kind * 32 + set) * words + word]; }

  __device__ unsigned pieces_of(const Pooling& pooling, const Tile& tile, int64_t word) const {
    return at(0, map_digit(pooling, tile.image, tile.map, 0), word) &
           at(1, map_digit(pooling, tile.image, tile.map, 1), word) & at(2, tile.top / kSide % 32, word) &
           at(3, tile.left / kSide % 32, word);
  }
};

// A warp takes the 32 pieces of one word.
template <typename G>
__global__ void fill_sets_kernel(const __grid_constant__ Pooling pooling, Pieces pieces, Sets sets) {
  for (int64_t word : warp_stride(sets.words)) {
    int first[Sets::kKinds] = {}, count[Sets::kKinds] = {};  // of the sets that hold this lane's piece
    if (const int64_t index = word * 32 + lane_index(); index < pieces.count) {
      const Piece piece = pieces.at(pooling, index);
      if (const Region<G>& region = region_of<G>(pooling, piece.roi); region.map >= 0) {
        const Window window = footprint(region.samples, piece.bins, pooling.maps[region.map]);
        first[0] = Sets::map_digit(pooling, region.image, region.map, 0), count[0] = 1;
        first[1] = Sets::map_digit(pooling, region.image, region.map, 1), count[1] = 1;
        first[2] = window.top / kSide, count[2] = ceil_div(window.bottom, kSide) - first[2];
        first[3] = window.left / kSide, count[3] = ceil_div(window.right, kSide) - first[3];
      }
    }
#pragma unroll
    for (int kind = 0; kind < Sets::kKinds; ++kind) {
      unsigned own = 0;
      for (int set = 0; set < 32; ++set) {
        const unsigned members = __ballot_sync(kFullWarp, ((set - first[kind]) & 31) < count[kind]);
        if (set == lane_index()) own = members;
      }
      sets.at(kind, lane_index(), word) = own;
    }
  }
}

// Those of a word's pieces whose RoI does touch the tile.
template <typename G>
__device__ unsigned confirmed(const Pooling& pooling, const Pieces& pieces, const Tile& tile, int64_t word,
                              unsigned candidates) {
  for (unsigned rest = candidates; rest != 0; rest &= rest - 1) {
    const int bit = __ffs(rest) - 1;
    const Region<G>& region = region_of<G>(pooling, (word * 32 + bit) / pieces.in_roi);
    const bool meets = region.window.meets({tile.top, tile.top + kSide, tile.left, tile.left + kSide});
    if (!meets || region.image != tile.image || region.map != tile.map) candidates ^= 1u << bit;
  }
  return candidates;
}

MYLIB_HOST_DEVICE int64_t tiles_in(const Pooling& pooling, const Map& map, int64_t slabs) {
  return int64_t{ceil_div(map.height, kSide)} * ceil_div(map.width, kSide) * pooling.images * slabs;
}

// Coarse maps come first, as their tiles have the most RoIs.
template <typename G>
__device__ Tile find_tile(const Pooling& pooling, int64_t index) {
  const int64_t slabs = ceil_div<int64_t>(pooling.channels, kTileChannels<G>);
  int32_t map = pooling.map_count - 1;
  while (index >= tiles_in(pooling, pooling.maps[map], slabs)) index -= tiles_in(pooling, pooling.maps[map--], slabs);
  const uint32_t across = ceil_div(pooling.maps[map].width, kSide), down = ceil_div(pooling.maps[map].height, kSide);
  const int64_t tile = index / slabs, image = tile / (across * down);
  const auto place = uint32_t(tile - image * (across * down));
  return {image, (index - tile * slabs) * kTileChannels<G>, map, int32_t(place / across * kSide),
          int32_t(place % across * kSide)};
}

// A thread's place in the tile.
struct Seat {
  int group, column, strip;

  __device__ Seat()
      : group(threadIdx.x % kGroups), column(threadIdx.x / kGroups % kSide), strip(threadIdx.x / kGroups / kSide) {}
};

// A line is a row or a column of bins, and those of a batch are numbered 8 × piece + place. Pixels that a line does not
// read are marked, and not just given a weight of 0, so that an infinite gradient cannot reach them.
template <typename G>
struct Batch {
  Group<G> grads[kBatch][kPieceSlots][kGroups + 1];             // the spare group moves the next bin to other banks
  alignas(16) G weights[2][kWarpSize][kSide + 16 / sizeof(G)];  // [rows or columns, line, pixel]
  unsigned rows_of_line[kWarpSize];
  unsigned lines_of_strip[kSide / kStrip], lines_of_column[kSide];

  // A thread copies one bin of one piece.
  template <typename T>
  __device__ void copy_grads(const Pooling& pooling, const Tile& tile, const Piece* pieces, int count, const T* grad) {
    constexpr int kPack = kWidestPack<G>, kAtOnce = 4;
    const int number = threadIdx.x / kPieceSlots, slot = threadIdx.x % kPieceSlots;
    if (number >= count || !pieces[number].has(slot)) return;
    const T* first = grad + pieces[number].in_pooled(pooling, tile.first_channel, slot);
    const int channels = int(min(pooling.channels - tile.first_channel, int64_t{kTileChannels<G>}));
#pragma unroll 1
    for (int group = 0; group * kPack < channels; group += kAtOnce) {
      Stored<T, 1> values[kAtOnce * kPack];
#pragma unroll
      for (int i = 0; i < kAtOnce * kPack; ++i) {
        const int channel = group * kPack + i;
        values[i] = Stored<T, 1>::read_only(first + channel * pooling.bins(), channel < channels);
      }
#pragma unroll
      for (int step = 0; step < kAtOnce; ++step) {
        Group<G> wide;
#pragma unroll
        for (int i = 0; i < kPack; ++i) wide[i] = values[step * kPack + i].widened()[0];
        grads[number][slot][group + step] = wide;
      }
    }
  }

  // A whole warp calls it, and each lane takes a line.
  __device__ void weigh(const Pooling& pooling, const Tile& tile, const Piece* pieces, int count, bool is_column) {
    unsigned pixels = 0;
    if (const int number = lane_index() / kPieceSide; number < count) {
      const auto line = BinLine<G>::of(region_of<G>(pooling, pieces[number].roi), pooling.maps[tile.map],
                                       pieces[number], is_column, lane_index() % kPieceSide);
      const int32_t begin = is_column ? tile.left : tile.top;
      G* own = weights[is_column][lane_index()];
      line.for_each_tap(line.samples_reading(begin, begin + kSide), [&](int32_t pixel, G weight) {
        const unsigned place = pixel - begin;
        if (place >= kSide) return;
        own[place] = pixels >> place & 1 ? own[place] + weight : weight;
        pixels |= 1u << place;
      });
    }
    if (!is_column) rows_of_line[lane_index()] = pixels;
    const int step = is_column ? 1 : kStrip;
#pragma unroll 1
    for (int i = 0; i * step < kSide; ++i) {
      const unsigned lines = __ballot_sync(kFullWarp, pixels >> (i * step) & ((1u << step) - 1));
      if (lane_index() == 0) (is_column ? lines_of_column : lines_of_strip)[i] = lines;
    }
  }

  __device__ void add_to(Group<G> (&sums)[kStrip]) const {
    const Seat seat;
    const unsigned all_across = lines_of_column[seat.column];
#pragma unroll 1
    for (unsigned down = lines_of_strip[seat.strip]; down != 0; down &= down - 1) {
      const int row = __ffs(down) - 1, number = row / kPieceSide;
      unsigned across = all_across & 0xffu << (number * kPieceSide);
      if (across == 0) continue;
      Group<G> sum{};
#pragma unroll 1
      for (; across != 0; across &= across - 1) {
        const int column = __ffs(across) - 1, slot = row % kPieceSide * kPieceSide + column % kPieceSide;
        add_scaled(sum, weights[1][column][seat.column], Group<G>(grads[number][slot][seat.group]));
      }
      const unsigned pixels = rows_of_line[row] >> (seat.strip * kStrip);
      const auto factors = *reinterpret_cast<const Pack<G, kStrip>*>(&weights[0][row][seat.strip * kStrip]);
#pragma unroll
      for (int y = 0; y < kStrip; ++y) {
        if (pixels >> y & 1) add_scaled(sums[y], factors[y], sum);
      }
    }
  }
};

template <typename G>
using Planes = G[kTileChannels<G>][kSide * kSide + 1];

// The whole block must call it. Unless the map is channels-last, the sums pass through `planes` to leave along rows.
template <typename T, typename G>
__device__ void write_tile(const Pooling& pooling, const Tile& tile, const Group<G> (&sums)[kStrip],
                           Planes<G>& planes) {
  constexpr int kPack = kWidestPack<G>;
  const Map& map = pooling.maps[tile.map];
  const int channels = int(min(pooling.channels - tile.first_channel, int64_t{kTileChannels<G>}));
  const int32_t rows = map.height - tile.top, columns = map.width - tile.left;
  T* corner = static_cast<T*>(map.data) + tile.image * map.image_stride + tile.first_channel * map.channel_stride +
              pixel_offset(map, tile.top, tile.left);
  const Seat seat;
  if (map.channel_stride == 1) {
#pragma unroll
    for (int y = 0; y < kStrip; ++y) {
      if (seat.strip * kStrip + y >= rows || seat.column >= columns || seat.group * kPack >= channels) continue;
      T* target = corner + pixel_offset(map, seat.strip * kStrip + y, seat.column) + seat.group * kPack;
      if (pooling.packed) {
        store_pack<kPack>(target, sums[y]);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (seat.group * kPack + i < channels) target[i] = narrow<T>(sums[y][i]);
      }
    }
    return;
  }
  __syncthreads();  // the planes take the place of the last batch
#pragma unroll
  for (int y = 0; y < kStrip; ++y) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      planes[seat.group * kPack + i][(seat.strip * kStrip + y) * kSide + seat.column] = sums[y][i];
    }
  }
  __syncthreads();
  static_assert(kThreads == kSide * kSide);
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  if (y >= rows || x >= columns) return;
  T* target = corner + pixel_offset(map, y, x);
#pragma unroll 4
  for (int channel = 0; channel < channels; ++channel) {
    target[channel * map.channel_stride] = narrow<T>(planes[channel][threadIdx.x]);
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 3)
    spread_kernel(const __grid_constant__ Pooling pooling, Pieces pieces, Sets sets, int64_t tiles, const T* grad) {
  using G = Acc<T>;
  union Room {
    Batch<G> batch;
    Planes<G> planes;
  };
  __shared__ Room room;
  __shared__ Piece chosen[kBatch];
  __shared__ Tile tile;  // here, to leave the registers to the sums
  for (int64_t index : block_stride(tiles)) {
    __syncthreads();  // the last tile is still being written
    if (threadIdx.x == 0) tile = find_tile<G>(pooling, index);
    __syncthreads();
    const bool has_channels = tile.first_channel + Seat().group * kWidestPack<G> < pooling.channels;
    Group<G> sums[kStrip] = {};
    for (int64_t first_word = 0; first_word < sets.words; first_word += kThreads) {
      const int64_t word = first_word + threadIdx.x;
      unsigned hits = word < sets.words ? sets.pieces_of(pooling, tile, word) : 0;
      if (sets.wrap) hits = confirmed<G>(pooling, pieces, tile, word, hits);
      // Both count from the batch at hand: the place of this thread's next piece, and the pieces that are left.
      auto [place, left] = block_scan<kThreads>(__popc(hits));
      for (; left > 0; left -= kBatch, place -= kBatch) {
        for (; hits != 0 && place < kBatch; hits &= hits - 1)
          chosen[place++] = pieces.at(pooling, word * 32 + __ffs(hits) - 1);
        __syncthreads();
        // The last two warps have the last piece to copy, which is the most often absent.
        const int from_last = kThreads / kWarpSize - 1 - warp_index();
        if (from_last < 2) room.batch.weigh(pooling, tile, chosen, left, /*is_column=*/from_last == 1);
        room.batch.copy_grads(pooling, tile, chosen, left, grad);
        __syncthreads();
        if (has_channels) room.batch.add_to(sums);
      }
    }
    write_tile<T, G>(pooling, tile, sums, room.planes);
  }
}

}  // namespace

int64_t upright_scratch_words(const Pooling& pooling) {
  return Sets::kKinds * round_up<int64_t>(Pieces::of(pooling).count, 32);
}

void spread_upright(Stream stream, const Pooling& pooling, const void* grad, uint32_t* scratch) {
  const Pieces pieces = Pieces::of(pooling);
  Sets sets{scratch, ceil_div<int64_t>(pieces.count, 32), pooling.images * pooling.map_count > 32 * 32};
  dispatch_floating(pooling.dtype, [&](auto element) {
    using T = decltype(element);
    int64_t tiles = 0;
    for (int i = 0; i < pooling.map_count; ++i) {
      const Map& map = pooling.maps[i];
      tiles += tiles_in(pooling, map, ceil_div<int64_t>(pooling.channels, kTileChannels<Acc<T>>));
      sets.wrap |= std::max(map.height, map.width) > 32 * kSide;
    }
    launch(fill_sets_kernel<Acc<T>>, stream, grid_for_warps(stream, sets.words), pooling, pieces, sets);
    launch(spread_kernel<T>, stream, grid_for_blocks(stream, tiles, kThreads), pooling, pieces, sets, tiles,
           static_cast<const T*>(grad));
  });
}

}  // namespace mylib::cuda
