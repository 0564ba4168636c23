// Weighted boxes fusion. Each box changes what the next of its class sees, so only classes can run side by side.
//
// A hash of the label deals the classes out to blocks. A block goes through its boxes from the best score down. Each of
// its threads owns every 128th fused box and measures the new box against those, and a reduction finds the best match.
#include "cuda/nms/fuse_boxes.h"

#include "common/suppression.h"
#include "cuda/base/collective.cuh"
#include "cuda/base/launch.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kNoRow = -1;

struct Member {
  ScoredBox box;
  int64_t label, row;
};

__device__ int64_t label_of(const Fusion& f, int64_t row) {
  return f.labels ? f.labels[row] : 0;
}

__device__ uint32_t block_of(int64_t label) {
  return __umulhi(static_cast<uint32_t>(static_cast<uint64_t>(label) * 0x9E3779B97F4A7C15ull >> 32), gridDim.x);
}

__device__ void write(const Fusion& f, int64_t row, const FusedBox& fused) {
  f.boxes[row] = fused.box;
  f.scores[row] = fused.score(f.models);
  atomicAdd(f.fused_count, 1u);
}

// The box of this rank if it is this block's to fuse. One that stays alone is written at once.
__device__ Member take(const Fusion& f, int64_t rank) {
  const Member none{{}, 0, kNoRow};
  if (rank >= f.count) return none;
  const int64_t row = f.order[rank], label = label_of(f, row);
  if (block_of(label) != blockIdx.x) return none;
  const ScoredBox box = ScoredBox::from(f.boxes[row], f.scores[row]);
  f.scores[row] = kNoFusedBox;
  if (box.can_fuse()) return {box, label, row};
  if (!box.is_left_out()) write(f, row, FusedBox::from(box));
  return none;
}

// Returns the number of slots in use afterwards. The whole block must call it.
__device__ int64_t add(const Fusion& f, const Member& member, FusionSlot* slots, int64_t used) {
  BestMatch best{f.iou_threshold, BestMatch::kNone};
  for (int64_t slot = threadIdx.x; slot < used; slot += kThreads) {
    const Box<double> box = slots[slot].fused.box;
    if (slots[slot].label != member.label || !(f.iou_threshold < 0 || boxes_meet(box, member.box.box))) continue;
    const BestMatch match{box_iou(box, member.box.box), slot};
    if (best.loses_to(match)) best = match;
  }
  const int64_t slot = block_reduce(best, [](BestMatch a, BestMatch b) { return a.loses_to(b) ? b : a; }).seniority;
  if (slot != BestMatch::kNone) {
    if (slot % kThreads == threadIdx.x) slots[slot].fused.add(member.box);
    return used;
  }
  if (used % kThreads == threadIdx.x) slots[used] = {FusedBox::from(member.box), member.label, member.row};
  return used + 1;
}

__global__ void __launch_bounds__(kThreads) fuse_kernel(Fusion f) {
  __shared__ Member members[kThreads];
  // A block's slots come after one for each box of the blocks before it.
  int64_t of_earlier_blocks = 0;
  for (int64_t row = threadIdx.x; row < f.count; row += kThreads) {
    of_earlier_blocks += block_of(label_of(f, row)) < blockIdx.x;
  }
  FusionSlot* slots = f.slots + block_reduce(of_earlier_blocks, Sum{});

  int64_t used = 0;
  for (int64_t first = 0; first < f.count; first += kThreads) {
    members[threadIdx.x] = take(f, first + threadIdx.x);
    if (!__syncthreads_or(members[threadIdx.x].row != kNoRow)) continue;
    for (int i = 0; i < kThreads; ++i) {
      if (members[i].row != kNoRow) used = add(f, members[i], slots, used);
    }
    __syncthreads();
  }
  for (int64_t slot = threadIdx.x; slot < used; slot += kThreads) write(f, slots[slot].first_row, slots[slot].fused);
}

}  // namespace

void launch_fusion(Stream stream, const Fusion& fusion) {
  const int64_t blocks = fusion.labels ? std::min<int64_t>(fusion.count, 2 * stream.multiprocessors) : 1;
  launch(fuse_kernel, stream, grid_for_blocks(stream, blocks, kThreads), fusion);
}

}  // namespace mylib::cuda
