// Greedy suppression in two launches for each chunk of 4,096 candidates. The scratch is that of one chunk, at most 2
// MB.
//
// 1. Compare. The whole GPU tests the chunk's pairs, a block taking one slice of 128 candidates against another. Each
//    candidate gets its "links": a bit for each better box that overlaps it. Most slices hold no such box, so a summary
//    says which do, and only their bits are stored. Other blocks test the chunk against what earlier chunks kept.
// 2. Settle. One block decides a tile of 1,024 candidates at a time, in rounds. In a round, a candidate is dropped if a
//    box that it is linked to is kept, and kept if all such boxes are dropped. Real scenes take a handful of rounds.
//
// A list of one tile need not be ranked first. Comparing two boxes then also says which has the better score, and a
// box's rank is the number that do.
//
// nms_groups adds a launch, in which each dropped box looks through the kept ones for the first that overlaps it.
#include "cuda/base/launch.cuh"
#include "cuda/nms/greedy.cuh"

namespace mylib::cuda {
namespace {

constexpr int kTile = kMostUnranked;
constexpr int kChunkSlices = 32;  // a word has a bit for each
constexpr int kChunk = kChunkSlices * kSlice;
constexpr int kMostKeptSlices = 64;

// A bit for each box of a slice.
struct alignas(16) SliceBits {
  uint32_t words[kSliceWords];

  __device__ bool meets(const SliceBits& other) const {
    uint32_t common = 0;
#pragma unroll
    for (int i = 0; i < kSliceWords; ++i) common |= words[i] & other.words[i];
    return common;
  }
};

// What a slice holds for one candidate.
struct alignas(2) Summary {
  bool has_links;
  uint8_t better_boxes;
};

// The scratch of a chunk. Its `width` is a whole number of slices.
struct Chunk {
  int64_t begin;
  int width;
  SliceBits* links;       // [lists, slices, width], without the links inside the candidate's own warp
  Summary* summaries;     // [lists, slices, width]
  uint32_t* in_own_warp;  // [lists, width]: those links
  uint32_t* removed;      // [lists, width]: whether a box of an earlier chunk suppresses it; unset in the first chunk

  __host__ __device__ int slices() const { return width / kSlice; }
  __device__ int64_t cell(int64_t list, int slice, int position) const {
    return (list * slices() + slice) * width + position;
  }
};

int chunk_width(int64_t candidates) {
  return static_cast<int>(std::min<int64_t>(kChunk, round_up<int64_t>(candidates, kSlice)));
}

// A bit for each of 32 keys that is better than `key`. The first `earlier` of them win a tie.
__device__ uint32_t better_keys(const uint32_t* keys, uint32_t key, int earlier) {
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) bits |= uint32_t{keys[i] < key + (i < earlier)} << i;
  return bits;
}

// Links this thread's candidate, which is at `position` in the chunk, to the better boxes of one slice.
template <typename Shape>
__device__ void link_to_slice(const Candidates<Shape>& s, const Chunk& chunk, int64_t list, int slice, int position,
                              const Item<Shape>& item, Slice<Shape>& others) {
  __shared__ uint32_t keys[kSlice];
  const int64_t size = candidates_in(s, list) - chunk.begin;
  const int staged = slice * kSlice + threadIdx.x;
  __syncthreads();  // the block's last task may still be reading
  others.stage(s, list, staged < size ? index_at(s, list, chunk.begin + staged) : kNoBox);
  if (!s.order) keys[threadIdx.x] = staged < size ? score_key(s.scores[staged]) : ~0u;
  const uint32_t key = !s.order && position < size ? score_key(s.scores[position]) : 0;
  __syncthreads();
  if (position >= size) return;

  const Core core = s.overlaps.core(item.shape);
  SliceBits links{};
  int better_boxes = 0;
#pragma unroll 1
  for (int word = 0; word < kSliceWords; ++word) {
    const int earlier = position - (slice * kSlice + word * kWarpSize);
    const uint32_t better = s.order ? lowest_bits(earlier) : better_keys(keys + word * kWarpSize, key, earlier);
    better_boxes += __popc(better);
    const uint32_t bits = others.suppressors(s, word, better, item, core);
    const bool is_own_warp = earlier == lane_index();
    if (is_own_warp) chunk.in_own_warp[list * chunk.width + position] = bits;
    // The words are shifted in, since an array that is indexed by `word` would not stay in registers.
    links = {{links.words[1], links.words[2], links.words[3], is_own_warp ? 0 : bits}};
  }
  const bool has_links = links.meets(links);
  chunk.summaries[chunk.cell(list, slice, position)] = {has_links, static_cast<uint8_t>(better_boxes)};
  if (has_links) chunk.links[chunk.cell(list, slice, position)] = links;
}

// A task compares one slice of the chunk with another slice of it, or with every `kept_slices`th slice of the kept.
template <typename Shape>
__global__ void __launch_bounds__(kSlice, 3) compare_chunk(Candidates<Shape> s, Chunk chunk, int kept_slices) {
  __shared__ Slice<Shape> others;
  const int slices = chunk.slices(), tasks_per_list = slices * (slices + kept_slices);
  for (int64_t task : block_stride(s.lists * tasks_per_list)) {
    const int64_t list = task / tasks_per_list, size = candidates_in(s, list) - chunk.begin;
    const int within = static_cast<int>(task - list * tasks_per_list), slice = within % slices, other = within / slices;
    const bool all_are_worse = s.order && other > slice && other < slices;
    if (all_are_worse || slice * kSlice >= size || (chunk.begin > 0 && s.counts[list] >= s.max_output)) continue;
    const int position = slice * kSlice + threadIdx.x;
    const Item<Shape> item = s.item(list, index_at(s, list, chunk.begin + (position < size ? position : 0)));
    if (other < slices) {
      link_to_slice(s, chunk, list, other, position, item, others);
    } else if (others.best_kept_suppressor(s, list, (other - slices) * kSlice, kept_slices * kSlice, item,
                                           position < size) != kNoBox) {
      atomicOr(&chunk.removed[list * chunk.width + position], 1u);
    }
  }
}

// Which of the chunk's candidates are kept so far, and which are not decided yet.
struct Decisions {
  SliceBits kept[kChunkSlices], open[kChunkSlices];

  __device__ void set_for_warp(int position, uint32_t kept_lanes, uint32_t open_lanes) {
    if (lane_index() != 0) return;
    kept[position / kSlice].words[position % kSlice / kWarpSize] = kept_lanes;
    open[position / kSlice].words[position % kSlice / kWarpSize] = open_lanes;
  }
};

// Decides a tile, a candidate a thread, and returns whether this thread's is kept. `linked` has a bit for each slice
// that holds links of it. Each round decides at least the best open candidate, so the rounds end.
__device__ bool settle_tile(const Chunk& chunk, int64_t list, int position, bool open, uint32_t linked,
                            Decisions& decisions) {
  const uint32_t in_own_warp = open ? chunk.in_own_warp[list * chunk.width + position] : 0;
  uint32_t kept = 0;
  decisions.set_for_warp(position, 0, __ballot_sync(kFullWarp, open));
  while (__syncthreads_or(open)) {
    for (uint32_t rest = linked; open && rest; rest &= rest - 1) {
      const int slice = __ffs(rest) - 1;
      const SliceBits links = chunk.links[chunk.cell(list, slice, position)];
      open = !links.meets(decisions.kept[slice]);
      if (!links.meets(decisions.open[slice])) linked ^= 1u << slice;
    }
    const uint32_t open_lanes = settle_warp(open, linked != 0, in_own_warp, kept);
    __syncthreads();
    decisions.set_for_warp(position, kept, open_lanes);
  }
  return kept >> lane_index() & 1;
}

// Returns how many of the tile's survivors are better than `rank`, a rank within the tile, and adds them all to
// `total`.
__device__ int survivors_before(int rank, bool is_kept, int64_t& total) {
  __shared__ uint32_t kept_ranks[kTile / kWarpSize];
  if (warp_index() == 0) kept_ranks[lane_index()] = 0;
  __syncthreads();
  if (is_kept) atomicOr(&kept_ranks[rank / kWarpSize], 1u << rank % kWarpSize);
  __syncthreads();
  int before = 0;
  for (int word = 0; word < int(blockDim.x) / kWarpSize; ++word) {
    before += __popc(kept_ranks[word] & lowest_bits(rank - word * kWarpSize));
    total += __popc(kept_ranks[word]);
  }
  __syncthreads();
  return before;
}

__global__ void __launch_bounds__(kTile) settle_chunk(NmsLists s, Chunk chunk) {
  __shared__ Decisions decisions;
  for (int64_t list : block_stride(s.lists)) {
    const int64_t size = lesser<int64_t>(kChunk, candidates_in(s, list) - chunk.begin);
    int64_t count = chunk.begin > 0 ? s.counts[list] : 0;
    __syncthreads();  // the count is written below
    for (int start = 0; start < size && count < s.max_output; start += kTile) {
      const int position = start + threadIdx.x;
      const bool exists = position < size;
      const int64_t index = exists ? index_at(s, list, chunk.begin + position) : kNoBox;
      const bool open = exists && !(chunk.begin > 0 && chunk.removed[list * chunk.width + position]);
      if (exists) chunk.removed[list * chunk.width + position] = 0;

      uint32_t linked = 0;
      int better_boxes = 0;
      const int slices = !open ? 0 : s.order ? position / kSlice + 1 : chunk.slices();
#pragma unroll 8
      for (int slice = 0; slice < slices; ++slice) {
        const Summary summary = chunk.summaries[chunk.cell(list, slice, position)];
        linked |= uint32_t{summary.has_links} << slice;
        better_boxes += summary.better_boxes;
      }
      const bool is_kept = settle_tile(chunk, list, position, open, linked, decisions);
      const int64_t kept_earlier = count;
      const int64_t place = kept_earlier + survivors_before(better_boxes - start, is_kept, count);
      if (is_kept && place < s.max_output) s.kept[list * s.max_output + place] = index;
      if (exists && s.leaders) s.leaders[index] = is_kept ? index : kNoBox;
    }
    if (threadIdx.x == 0) s.counts[list] = lesser(count, s.max_output);
  }
}

template <typename Shape>
__global__ void __launch_bounds__(kSlice, 3) find_leaders(Candidates<Shape> s) {
  __shared__ Slice<Shape> others;
  for (int64_t slice : block_stride(ceil_div<int64_t>(s.length, kSlice))) {
    const int64_t index = slice * kSlice + threadIdx.x;
    const bool is_dropped = index < s.length && s.leaders[index] == kNoBox;
    const int64_t leader = others.best_kept_suppressor(s, 0, 0, kSlice, s.item(0, is_dropped ? index : 0), is_dropped);
    if (is_dropped) s.leaders[index] = leader;
  }
}

template <typename Shape>
void select(Stream stream, const Candidates<Shape>& s, void* workspace) {
  Chunk chunk{0, chunk_width(s.length), static_cast<SliceBits*>(workspace), nullptr, nullptr, nullptr};
  const int64_t candidates = s.lists * chunk.width, cells = candidates * chunk.slices();
  chunk.in_own_warp = reinterpret_cast<uint32_t*>(chunk.links + cells);
  chunk.removed = chunk.in_own_warp + candidates;
  chunk.summaries = reinterpret_cast<Summary*>(chunk.removed + candidates);
  for (; chunk.begin < s.length; chunk.begin += kChunk) {
    const int64_t most_kept = std::min(chunk.begin, s.max_output);
    const int kept_slices = static_cast<int>(std::min<int64_t>(kMostKeptSlices, ceil_div<int64_t>(most_kept, kSlice)));
    const int64_t tasks = s.lists * chunk.slices() * (chunk.slices() + kept_slices);
    launch(compare_chunk<Shape>, stream, grid_for_blocks(stream, tasks, kSlice), s, chunk, kept_slices);
    launch(settle_chunk, stream, grid_for_blocks(stream, s.lists, lesser(chunk.width, int{kTile})), NmsLists(s), chunk);
  }
  if (!s.leaders) return;
  launch(find_leaders<Shape>, stream, grid_for_blocks(stream, ceil_div<int64_t>(s.length, kSlice), kSlice), s);
}

}  // namespace

int64_t chunks_workspace_bytes(const NmsLists& lists) {
  const int64_t width = chunk_width(lists.length);
  return lists.lists * width * (width / kSlice * (sizeof(SliceBits) + sizeof(Summary)) + 2 * sizeof(uint32_t));
}

void launch_chunks(Stream stream, const NmsLists& lists, void* workspace) {
  with_shape(lists.kind, [&](auto shape) { select(stream, Candidates<decltype(shape)>(lists), workspace); });
}

}  // namespace mylib::cuda
