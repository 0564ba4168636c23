// What the kernels of greedy suppression share: reading candidates, testing them against a slice of others, and
// deciding those of one warp among themselves.
#pragma once

#include "cuda/base/collective.cuh"
#include "cuda/nms/overlap.cuh"

namespace mylib::cuda {

__device__ inline int64_t candidates_in(const NmsLists& s, int64_t list) {
  return s.ranked ? s.ranked[list] : s.length;
}

// A candidate's position is its place in `order`, or its index if the list is not ranked.
__device__ inline int64_t index_at(const NmsLists& s, int64_t list, int64_t position) {
  return s.order ? s.order[list * s.length + position] : position;
}

// The lowest `count` bits of a word. Any count will do.
__device__ inline uint32_t lowest_bits(int count) {
  return count >= kWarpSize ? ~0u : (1u << greater(count, 0)) - 1;
}

template <typename Shape>
struct Candidates : NmsLists {
  OverlapTest<Shape> overlaps;

  explicit Candidates(const NmsLists& all) : NmsLists(all), overlaps(all) {}

  __device__ Item<Shape> item(int64_t list, int64_t index) const {
    const auto narrow = static_cast<uint32_t>(index);
    const int64_t shape = list * (static_cast<uint32_t>(length) / candidates_per_shape) + narrow / candidates_per_shape;
    return {static_cast<const Shape*>(shapes)[shape], labels ? labels[index] : narrow % classes};
  }

  __device__ bool suppresses(const Item<Shape>& better, const Item<Shape>& worse) const {
    return better.label == worse.label && overlaps(better.shape, worse.shape);
  }
};

constexpr int kSlice = 128, kSliceWords = kSlice / kWarpSize;
constexpr int64_t kNoBox = -1;

// Boxes in shared memory, one for each thread of a block of kSlice threads.
template <typename Shape>
struct Slice {
  Core cores[kSlice];
  Item<Shape> items[kSlice];

  __device__ void stage(const Candidates<Shape>& s, int64_t list, int64_t index) {
    cores[threadIdx.x] = Core::nowhere();
    if (index == kNoBox) return;
    const Item<Shape> item = s.item(list, index);
    items[threadIdx.x] = item;
    cores[threadIdx.x] = s.overlaps.core(item.shape);
  }

  // A bit for each of the `eligible` among the 32 boxes of a word that would suppress `item`.
  __device__ uint32_t suppressors(const Candidates<Shape>& s, int word, uint32_t eligible, const Item<Shape>& item,
                                  const Core& core) const {
    if (!eligible) return 0;
    uint32_t near = 0, found = 0;
#pragma unroll
    for (int i = 0; i < kWarpSize; ++i) {
      const Core other = cores[word * kWarpSize + i];
      near |= uint32_t{boxes_meet(other.box, core.box)} << i;
    }
    for (near &= eligible; near; near &= near - 1) {
      const int i = __ffs(near) - 1;
      found |= uint32_t{s.suppresses(items[word * kWarpSize + i], item)} << i;
    }
    return found;
  }

  // The index of the best kept box that suppresses `item`, or kNoBox. It looks at the slices of kept boxes that start
  // at `first` and then every `step`. The whole block must call it, with `wanted` false in threads that have no item.
  __device__ int64_t best_kept_suppressor(const Candidates<Shape>& s, int64_t list, int64_t first, int64_t step,
                                          const Item<Shape>& item, bool wanted) {
    const int64_t* kept = s.kept + list * s.max_output;
    const int64_t count = s.counts[list];
    const Core core = s.overlaps.core(item.shape);
    int64_t best = kNoBox;
    for (; first < count && __syncthreads_or(wanted && best == kNoBox); first += step) {
      stage(s, list, first + threadIdx.x < count ? kept[first + threadIdx.x] : kNoBox);
      __syncthreads();
#pragma unroll 1
      for (int word = 0; wanted && best == kNoBox && word < kSliceWords; ++word) {
        const uint32_t bits = suppressors(s, word, ~0u, item, core);
        if (bits) best = kept[first + word * kWarpSize + __ffs(bits) - 1];
      }
    }
    return best;
  }
};

// Decides all the `open` lanes that a warp can by itself, adds the survivors to `kept`, and returns the lanes that are
// still open. `in_own_warp` has a bit for each better lane that overlaps this one. A `blocked` lane overlaps a better
// box of another warp that is not decided yet.
__device__ inline uint32_t settle_warp(bool& open, bool blocked, uint32_t in_own_warp, uint32_t& kept) {
  for (;;) {
    open = open && !(in_own_warp & kept);
    const uint32_t open_lanes = __ballot_sync(kFullWarp, open);
    const bool safe = open && !blocked && !(in_own_warp & open_lanes);
    const uint32_t safe_lanes = __ballot_sync(kFullWarp, safe);
    if (!safe_lanes) return open_lanes;
    kept |= safe_lanes;
    open = open && !safe;
  }
}

}  // namespace mylib::cuda
