// Greedy suppression on the device, in memory that is linear in the number of boxes.
//
// One block settles a tile of candidates a warp at a time: a warp decides its 32 among themselves with ballots, and the
// later warps drop what those suppress. For a short output, one launch does only that, tile after tile, until the
// output is full. Otherwise candidates go in chunks: the whole GPU first compares a chunk with itself and with the
// boxes kept so far, and the one block then needs only the resulting bits.
#include "cuda/nms/nms.h"

#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/nms/overlap.cuh"

namespace mylib::cuda {
namespace {

constexpr int kTile = 512, kTileWords = kTile / kWarpSize;
constexpr int kChunk = 2048, kChunkWords = kChunk / kWarpSize;
constexpr int kSlice = 128;  // a comparing block takes this many candidates against this many others at a time
constexpr int kMostKeptSlices = 64;
constexpr int64_t kLongestShortOutput = 1024;

template <typename Shape>
struct Selection : NmsLists {
  ThresholdFor<Shape> threshold;
  Item<Shape>* kept_items;  // [lists, max_output]
  uint32_t* overlaps;  // [lists, kChunkWords, kChunk]: for each candidate of the chunk, the earlier ones it overlaps
  uint32_t* removed;   // [lists, kChunk]: whether a box from an earlier chunk suppresses it

  __device__ int64_t candidates(int64_t list) const { return ranked ? ranked[list] : length; }
  __device__ bool exists(int64_t list, int64_t rank) const { return rank < candidates(list); }

  __device__ Item<Shape> item(int64_t list, int64_t rank) const {
    const auto index = static_cast<uint32_t>(order[list * length + rank]);
    const int64_t shape = list * (static_cast<uint32_t>(length) / candidates_per_shape) + index / candidates_per_shape;
    return {static_cast<const Shape*>(shapes)[shape], labels ? labels[index] : index % classes};
  }

  __device__ bool suppresses(const Item<Shape>& better, const Item<Shape>& worse) const {
    return better.label == worse.label && overlap(better.shape, worse.shape, threshold, boxes_are_double);
  }

  // A bit for each of the first `count` of `others` that would suppress `item`.
  __device__ uint32_t suppressors(const Item<Shape>* others, int count, const Item<Shape>& item) const {
    uint32_t bits = 0;
    for (int i = 0; i < count; ++i) bits |= uint32_t{suppresses(others[i], item)} << i;
    return bits;
  }

  __device__ void keep(int64_t list, int64_t place, int64_t rank) const {
    kept[list * max_output + place] = order[list * length + rank];
    kept_items[list * max_output + place] = item(list, rank);
  }
};

// The lanes that survive. `suppressors` has a bit for each earlier lane that overlaps this one.
__device__ uint32_t settle_warp(bool alive, uint32_t suppressors) {
  uint32_t kept = 0;
  for (uint32_t open = __ballot_sync(kFullWarp, alive); open; open = __ballot_sync(kFullWarp, alive)) {
    const bool safe = alive && !(suppressors & open);
    kept |= __ballot_sync(kFullWarp, safe);
    alive = alive && !safe && !(suppressors & kept);
  }
  return kept;
}

// Decides the tile that starts at rank `first`, a candidate a thread, and appends its survivors to the `count` kept so
// far. `is_hit(warp, lanes)` says whether one of those lanes of an earlier warp suppresses this thread's candidate.
template <typename Shape, typename IsHit>
__device__ void settle_tile(const Selection<Shape>& s, int64_t list, int64_t first, bool alive, uint32_t in_own_warp,
                            IsHit is_hit, uint32_t* kept_lanes, int64_t& count) {
  int64_t place = s.max_output;
  for (int warp = 0; warp < kTileWords && first + warp * kWarpSize < s.length && count < s.max_output; ++warp) {
    if (warp == warp_index()) {
      const uint32_t lanes = settle_warp(alive, in_own_warp);
      if (lane_index() == 0) kept_lanes[warp] = lanes;
      if (lanes >> lane_index() & 1) place = count + __popc(lanes & ((1u << lane_index()) - 1));
    }
    __syncthreads();
    count += __popc(kept_lanes[warp]);
    if (warp < warp_index() && alive) alive = !is_hit(warp, kept_lanes[warp]);
  }
  if (place < s.max_output) s.keep(list, place, first + threadIdx.x);
  __syncthreads();  // the next tile reads what was kept, and reuses shared memory
}

template <typename Shape>
__global__ void __launch_bounds__(kTile) select_short_output(Selection<Shape> s) {
  __shared__ Item<Shape> tile[kTile];
  __shared__ uint32_t kept_lanes[kTileWords];
  for (int64_t list : block_stride(s.lists)) {
    int64_t count = 0;
    for (int64_t first = 0; count < s.max_output && s.exists(list, first); first += blockDim.x) {
      bool alive = s.exists(list, first + threadIdx.x);
      const Item<Shape> item = s.item(list, alive ? first + threadIdx.x : first);
      tile[threadIdx.x] = item;
      for (int64_t k = 0; alive && k < count; ++k) alive = !s.suppresses(s.kept_items[list * s.max_output + k], item);
      __syncthreads();
      const auto is_hit = [&](int warp, uint32_t lanes) {
        for (; lanes; lanes &= lanes - 1) {
          if (s.suppresses(tile[warp * kWarpSize + __ffs(lanes) - 1], item)) return true;
        }
        return false;
      };
      const uint32_t in_own_warp = alive ? s.suppressors(tile + warp_index() * kWarpSize, lane_index(), item) : 0;
      settle_tile(s, list, first, alive, in_own_warp, is_hit, kept_lanes, count);
    }
    if (threadIdx.x == 0) s.counts[list] = lesser(count, s.max_output);
  }
}

template <typename Shape>
__global__ void start_chunks(Selection<Shape> s) {
  for (int64_t i : grid_stride(s.lists * kChunk)) s.removed[i] = 0;
  for (int64_t list : grid_stride(s.lists)) s.counts[list] = 0;
}

// A task compares one slice of the chunk with an earlier slice of it, or with every `kept_slices`th slice of the kept.
template <typename Shape>
__global__ void __launch_bounds__(kSlice, 4)
    compare_chunk(Selection<Shape> s, int64_t begin, int slices, int kept_slices) {
  __shared__ Item<Shape> others[kSlice];
  const int tasks_per_list = slices * (slices + kept_slices);
  for (int64_t task : block_stride(s.lists * tasks_per_list)) {
    const int64_t list = task / tasks_per_list, count = s.counts[list];
    const int within = static_cast<int>(task - list * tasks_per_list), slice = within % slices, other = within / slices;
    if (count >= s.max_output || !s.exists(list, begin + slice * kSlice) || (other > slice && other < slices)) continue;
    const int position = slice * kSlice + threadIdx.x;
    bool alive = s.exists(list, begin + position);
    const Item<Shape> item = s.item(list, alive ? begin + position : begin);

    // Both kinds of task share this loop, so that the test of a pair is compiled once.
    const bool against_kept = other >= slices;
    const int64_t step = against_kept ? kept_slices * kSlice : kChunk;
    const int64_t end = against_kept ? count : lesser<int64_t>(kChunk, s.candidates(list) - begin);
    for (int64_t first = (against_kept ? other - slices : other) * kSlice; first < end; first += step) {
      if (!__syncthreads_or(alive)) break;
      if (const int64_t i = first + threadIdx.x; i < end) {
        others[threadIdx.x] = against_kept ? s.kept_items[list * s.max_output + i] : s.item(list, begin + i);
      }
      __syncthreads();
      // In the chunk, a candidate gets a word even for a warp of which none come before it.
      const int64_t before = against_kept ? end - first : position - first;
      for (int i = 0; alive && i < kSlice && i <= before; i += kWarpSize) {
        const uint32_t bits = s.suppressors(others + i, static_cast<int>(lesser<int64_t>(kWarpSize, before - i)), item);
        if (!against_kept) {
          s.overlaps[(list * kChunkWords + (first + i) / kWarpSize) * kChunk + position] = bits;
        } else if (bits) {
          atomicOr(&s.removed[list * kChunk + position], 1u);
          alive = false;
        }
      }
    }
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kTile) settle_chunk(Selection<Shape> s, int64_t begin) {
  __shared__ uint32_t kept_lanes[kChunkWords];
  __shared__ uint32_t in_tile[kTileWords][kTile];  // fetched at once, since each step would wait for its own word
  for (int64_t list : block_stride(s.lists)) {
    int64_t count = s.counts[list];
    if (count >= s.max_output || !s.exists(list, begin)) continue;
    for (int start = 0; start < kChunk && count < s.max_output && s.exists(list, begin + start); start += kTile) {
      const int position = start + threadIdx.x, first_word = start / kWarpSize;
      const uint32_t* words = s.overlaps + list * kChunkWords * kChunk + position;
      bool alive = s.exists(list, begin + position) && !s.removed[list * kChunk + position];
      s.removed[list * kChunk + position] = 0;
      if (alive) {
        uint32_t hits = 0;
        for (int word = 0; word < first_word; ++word) hits |= words[word * kChunk] & kept_lanes[word];
        for (int warp = 0; warp <= warp_index(); ++warp)
          in_tile[warp][threadIdx.x] = words[(first_word + warp) * kChunk];
        alive = !hits;
      }
      const auto is_hit = [&](int warp, uint32_t lanes) { return (in_tile[warp][threadIdx.x] & lanes) != 0; };
      const uint32_t in_own_warp = alive ? in_tile[warp_index()][threadIdx.x] : 0;
      settle_tile(s, list, begin + start, alive, in_own_warp, is_hit, kept_lanes + first_word, count);
    }
    if (threadIdx.x == 0) s.counts[list] = lesser(count, s.max_output);
  }
}

// Whether one block a list will do. The rotated IoU is too much work for it, and so is a long list whose output never
// fills. A list of pairs of box and class only looks long: a score threshold leaves few of them.
bool is_short_output(const NmsLists& lists) {
  const bool long_list = lists.classes == 1 && lists.length > 4 * kChunk;
  return lists.kind != ShapeKind::kRotatedBox && lists.max_output <= kLongestShortOutput / (long_list ? 8 : 1);
}

template <typename Shape>
void select(Stream stream, const NmsLists& lists, void* workspace) {
  Selection<Shape> s{lists, iou_threshold_as<ThresholdFor<Shape>>(lists.iou_threshold),
                     static_cast<Item<Shape>*>(workspace), nullptr, nullptr};
  if constexpr (!std::is_same_v<Shape, RotatedBox>) {
    if (is_short_output(lists)) {
      const auto threads = static_cast<unsigned>(std::min<int64_t>(kTile, round_up<int64_t>(s.length, kWarpSize)));
      return launch(select_short_output<Shape>, stream, grid_for_blocks(stream, s.lists, threads), s);
    }
  }
  s.removed = reinterpret_cast<uint32_t*>(s.kept_items + s.lists * s.max_output);
  s.overlaps = s.removed + s.lists * kChunk;
  launch(start_chunks<Shape>, stream, grid_for_threads(stream, s.lists * kChunk), s);
  for (int64_t begin = 0; begin < s.length; begin += kChunk) {
    const auto slices_of = [](int64_t items, int most) {
      return static_cast<int>(std::min<int64_t>(most, ceil_div<int64_t>(items, kSlice)));
    };
    const int slices = slices_of(s.length - begin, kChunk / kSlice);
    const int kept_slices = slices_of(std::min(begin, s.max_output), kMostKeptSlices);
    launch(compare_chunk<Shape>, stream, grid_for_blocks(stream, s.lists * slices * (slices + kept_slices), kSlice), s,
           begin, slices, kept_slices);
    launch(settle_chunk<Shape>, stream, grid_for_blocks(stream, s.lists, kTile), s, begin);
  }
}

template <typename T, typename Key>
__global__ void score_keys(const T* scores, int64_t count, Key* keys) {
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);  // flipping it makes the order that of signed integers
  for (int64_t i : grid_stride(count)) keys[i] = score_key(scores[i]) ^ kSign;
}

__device__ void copy_or_clear(char* target, const char* source, int64_t row, int64_t bytes) {
  for (int64_t i = 0; i < bytes; ++i) target[i] = row < 0 ? 0 : source[row * bytes + i];
}

__global__ void gather_detections(NmsLists s, DetectionGather g) {
  for (int64_t i : grid_stride(s.lists * g.max_output)) {
    const int64_t list = i / g.max_output, place = i % g.max_output;
    const int64_t pair = place < s.counts[list] ? s.kept[list * s.max_output + place] : -1;
    const int64_t row = list * s.length + pair;
    g.indices[i] = pair < 0 ? -1 : pair / s.classes;
    g.labels[i] = pair < 0 ? -1 : pair % s.classes;
    copy_or_clear(g.kept_boxes + i * g.box_bytes, g.boxes, pair < 0 ? -1 : row / s.candidates_per_shape, g.box_bytes);
    copy_or_clear(g.kept_scores + i * g.score_bytes, g.scores, pair < 0 ? -1 : row, g.score_bytes);
  }
}

}  // namespace

void launch_score_keys(Stream stream, bool wide, const void* scores, int64_t count, void* keys) {
  const auto run = [&](auto score) {
    using T = decltype(score);
    using Key = decltype(score_key(score));
    launch(score_keys<T, Key>, stream, grid_for_threads(stream, count), static_cast<const T*>(scores), count,
           static_cast<Key*>(keys));
  };
  wide ? run(double{}) : run(float{});
}

int64_t nms_workspace_bytes(const NmsLists& lists) {
  const int64_t item_bytes = with_shape(lists.kind, [](auto shape) { return sizeof(Item<decltype(shape)>); });
  const int64_t bit_bytes = is_short_output(lists) ? 0 : (kChunkWords + 1) * kChunk * sizeof(uint32_t);
  return lists.lists * (lists.max_output * item_bytes + bit_bytes);
}

void launch_nms(Stream stream, const NmsLists& lists, void* workspace) {
  with_shape(lists.kind, [&](auto shape) { select<decltype(shape)>(stream, lists, workspace); });
}

void launch_gather_detections(Stream stream, const NmsLists& lists, const DetectionGather& gather) {
  launch(gather_detections, stream, grid_for_threads(stream, lists.lists * gather.max_output), lists, gather);
}

}  // namespace mylib::cuda
