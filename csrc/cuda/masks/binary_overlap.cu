// masks_to_boxes, mask_iou and mask_nms.
//
// For the boxes a warp scans a row. The other two pack the masks into bits, and a warp counts the bits that a pair
// shares, within the words where both have any. mask_nms takes the masks in rounds, best first: the whole GPU compares
// those of a round with all worse ones that are left, and one block then goes through the round in order.
#include "cuda/masks/binary_overlap.h"

#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/warp_tasks.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;

struct Greater {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return a < b ? b : a; }
};

// How far a mask reaches to the left, up, to the right and down, each from the opposite edge. All are 0 if it is empty.
__global__ void find_reaches(const uint8_t* masks, int64_t count, int64_t height, int64_t width, int64_t* reaches) {
  for (int64_t row : warp_stride(count * height)) {
    int64_t to_left = 0, to_right = 0;
    for (int64_t x = lane_index(); x < width; x += kWarpSize) {
      if (masks[row * width + x]) to_left = Greater{}(to_left, width - x), to_right = x + 1;
    }
    if (!__any_sync(kFullWarp, to_right > 0)) continue;
    to_left = warp_reduce(to_left, Greater{}), to_right = warp_reduce(to_right, Greater{});
    const int side = lane_index();
    const int64_t y = row % height, reach = side == 0 ? to_left : side == 1 ? height - y : side == 2 ? to_right : y + 1;
    if (side < 4)
      atomicMax(reinterpret_cast<long long*>(reaches) + row / height * 4 + side, static_cast<long long>(reach));
  }
}

__global__ void write_boxes(const int64_t* reaches, int64_t count, int64_t height, int64_t width, float* boxes) {
  for (int64_t i : grid_stride(count * 4)) {
    const int64_t side = i % 4, reach = reaches[i];
    boxes[i] = reach == 0 ? 0 : side == 0 ? width - reach : side == 1 ? height - reach : reach - 1;
  }
}

// A warp makes 32 words of a mask, and each lane keeps one.
__global__ void pack(const uint8_t* masks, int64_t pixels, PackedMasks packed) {
  const int64_t tasks_per_mask = ceil_div<int64_t>(packed.words_per_mask, kWarpSize);
  for (int64_t task : warp_stride(packed.count * tasks_per_mask)) {
    const int64_t mask = task / tasks_per_mask, first = task % tasks_per_mask * kWarpSize;
    const int words = static_cast<int>(lesser<int64_t>(kWarpSize, packed.words_per_mask - first));
    uint32_t own = 0;
#pragma unroll 8
    for (int word = 0; word < words; ++word) {
      const int64_t pixel = (first + word) * kWarpSize + lane_index();
      const uint32_t bits = __ballot_sync(kFullWarp, pixel < pixels && masks[mask * pixels + pixel]);
      if (word == lane_index()) own = bits;
    }
    if (lane_index() < words) packed.words[mask * packed.words_per_mask + first + lane_index()] = own;
  }
}

struct Merge {
  __device__ MaskSummary operator()(const MaskSummary& a, const MaskSummary& b) const {
    return {a.area + b.area, lesser(a.first_word, b.first_word), Greater{}(a.end_word, b.end_word)};
  }
};

__global__ void summarise(PackedMasks packed) {
  for (int64_t mask : block_stride(packed.count)) {
    MaskSummary summary{0, packed.words_per_mask, 0};
    for (int64_t word = threadIdx.x; word < packed.words_per_mask; word += blockDim.x) {
      const uint32_t bits = packed.words[mask * packed.words_per_mask + word];
      if (bits) summary = Merge{}(summary, {__popc(bits), word, word + 1});
    }
    summary = block_reduce(summary, Merge{});
    if (threadIdx.x == 0) packed.summaries[mask] = summary;
  }
}

// The whole warp must call it, for one pair.
__device__ float overlap_of(const PackedMasks& first, int64_t i, const PackedMasks& second, int64_t j,
                            OverlapMode mode) {
  const MaskSummary a = first.summaries[i], b = second.summaries[j];
  const int64_t begin = Greater{}(a.first_word, b.first_word), end = lesser(a.end_word, b.end_word);
  if (begin >= end) return 0;
  const uint32_t *a_words = first.words + i * first.words_per_mask, *b_words = second.words + j * second.words_per_mask;
  int64_t shared = 0;
  for (int64_t word = begin + lane_index(); word < end; word += kWarpSize)
    shared += __popc(a_words[word] & b_words[word]);
  return mask_overlap(warp_reduce(shared, Sum{}), a.area, b.area, mode);
}

__global__ void compare_all(PackedMasks first, PackedMasks second, OverlapMode mode, float* overlaps) {
  for (int64_t pair : warp_stride(first.count * second.count)) {
    const float overlap = overlap_of(first, pair / second.count, second, pair % second.count, mode);
    if (lane_index() == 0) overlaps[pair] = overlap;
  }
}

// The round holds the ranks from `begin` up to `end`.
__global__ void compare_round(MaskSelection s, int64_t begin, int64_t end) {
  const int64_t left = s.masks.count - begin;
  for (int64_t pair : warp_stride((end - begin) * left)) {
    const int64_t better = begin + pair / left, worse = begin + pair % left;
    if (worse <= better) continue;
    const int64_t i = s.order[better], j = s.order[worse];
    const bool compete = !s.dropped[better] && !s.dropped[worse] && (!s.labels || s.labels[i] == s.labels[j]);
    const bool suppresses = compete && overlap_of(s.masks, i, s.masks, j, s.mode) > s.threshold;
    if (lane_index() == 0) s.suppresses[(better - begin) * s.masks.count + worse] = suppresses;
  }
}

// For one block.
__global__ void settle_round(MaskSelection s, int64_t begin, int64_t end) {
  for (int64_t better = begin; better < end; ++better) {
    if (s.dropped[better]) continue;  // the same for all threads: only better masks write it, before a barrier
    if (threadIdx.x == 0) s.kept[(*s.kept_count)++] = s.order[better];
    for (int64_t worse = better + 1 + threadIdx.x; worse < s.masks.count; worse += blockDim.x) {
      if (s.suppresses[(better - begin) * s.masks.count + worse]) s.dropped[worse] = true;
    }
    __syncthreads();
  }
}

}  // namespace

void launch_masks_to_boxes(Stream stream, const uint8_t* masks, int64_t count, int64_t height, int64_t width,
                           int64_t* reaches, float* boxes) {
  launch(find_reaches, stream, grid_for_warps(stream, count * height), masks, count, height, width, reaches);
  launch(write_boxes, stream, grid_for_threads(stream, count * 4), reaches, count, height, width, boxes);
}

void launch_pack_masks(Stream stream, const uint8_t* masks, int64_t pixels_per_mask, const PackedMasks& packed) {
  const int64_t tasks = packed.count * ceil_div<int64_t>(packed.words_per_mask, kWarpSize);
  launch(pack, stream, grid_for_warps(stream, tasks), masks, pixels_per_mask, packed);
  launch(summarise, stream, grid_for_blocks(stream, packed.count, kThreads), packed);
}

void launch_mask_iou(Stream stream, const PackedMasks& first, const PackedMasks& second, OverlapMode mode,
                     float* overlaps) {
  launch(compare_all, stream, grid_for_warps(stream, first.count * second.count), first, second, mode, overlaps);
}

void launch_mask_nms(Stream stream, const MaskSelection& selection) {
  const int64_t count = selection.masks.count;
  for (int64_t begin = 0; begin < count; begin += kMasksPerRound) {
    const int64_t end = std::min(begin + kMasksPerRound, count);
    launch(compare_round, stream, grid_for_warps(stream, (end - begin) * (count - begin)), selection, begin, end);
    launch(settle_round, stream, grid_for_blocks(stream, 1, kThreads), selection, begin, end);
  }
}

}  // namespace mylib::cuda
