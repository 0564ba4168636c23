// What the indices of kept boxes are made of: buckets of boxes, and the bounds on where a suppressor can be.
#pragma once

#include <type_traits>
#include <vector>

#include "cpu/base/scratch.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/boxes/simd/box_lanes.h"
#include "cpu/nms/simd/nms.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// Lists of kept boxes, each a chain of vector-wide blocks with the oldest boxes first.
template <typename T>
class Buckets {
 public:
  Buckets(int64_t count, const Suppression& rule)
      : threshold_(iou_threshold_as<T>(rule.iou_threshold)), shapes_overlap_(rule.shapes_overlap) {
    if (shapes_overlap_ && threshold_ > 0) threshold_ *= T(0.999);  // room for the rounding of an upper bound
    blocks_.reserve(3 * count + 8);
    advise_huge_pages(blocks_.data(), blocks_.capacity() * sizeof(Block));
    blocks_.resize(count);
  }

  // How many blocks have been tested: the measure of an index's cost.
  int64_t work() const { return work_; }

  C10_ALWAYS_INLINE void prefetch(uint32_t bucket) const { cpu::prefetch(blocks_.data(), bucket, 1); }

  C10_ALWAYS_INLINE bool suppress(uint32_t bucket, const Candidate<T>& candidate) {
    for (const Block* block = &blocks_[bucket];; block = &blocks_[block->next]) {
      if (block_suppresses(*block, candidate)) return true;
      if (block->next == 0) return false;
    }
  }

  bool any_suppresses(const Candidate<T>& candidate) {
    for (const Block& block : blocks_) {
      if (block_suppresses(block, candidate)) return true;
    }
    return false;
  }

  C10_ALWAYS_INLINE void add(uint32_t bucket, const Candidate<T>& candidate) {
    uint32_t last = blocks_[bucket].last ? blocks_[bucket].last : bucket;
    if (blocks_[last].size == kLanes<T>) last = extend(bucket, last);
    Block& block = blocks_[last];
    if constexpr (kMayHoldShapes) block.ranks[block.size] = candidate.rank;
    block.boxes.set(block.size++, candidate.box, candidate.area);
  }

 private:
  static constexpr bool kMayHoldShapes = std::is_same_v<T, double>;

  struct alignas(64) Block {
    Block() {}  // NOLINT: a defaulted constructor would zero the block first

    BoxLanes<T> boxes;
    uint32_t size = 0;
    uint32_t next = 0, last = 0;  // 0 for none; only a bucket's first block knows the last
    uint32_t ranks[kMayHoldShapes ? kLanes<T> : 1];
  };

  C10_NOINLINE uint32_t extend(uint32_t bucket, uint32_t last) {
    blocks_.emplace_back();
    return blocks_[bucket].last = blocks_[last].next = static_cast<uint32_t>(blocks_.size() - 1);
  }

  C10_ALWAYS_INLINE bool block_suppresses(const Block& block, const Candidate<T>& candidate) {
    ++work_;
    if constexpr (kMayHoldShapes) {
      if (shapes_overlap_) return shape_suppresses(block, candidate);
    }
    return true_lanes(block.boxes.iou(block.boxes.shared_area(candidate.box), candidate.area) > Vec<T>(threshold_));
  }

  // Two shapes share no more than their envelopes do, nor than the smaller one's area.
  C10_NOINLINE bool shape_suppresses(const Block& block, const Candidate<T>& candidate) const {
    const Vec<T> smaller = at::vec::clamp_max(Vec<T>::loadu(block.boxes.area), Vec<T>(candidate.area));
    const Vec<T> shared = at::vec::clamp_max(block.boxes.shared_area(candidate.box), smaller);
    for (uint32_t lanes = true_lanes(block.boxes.iou(shared, candidate.area) > Vec<T>(threshold_)); lanes;) {
      if (shapes_overlap_(block.ranks[pop_lane(lanes)], candidate.rank)) return true;
    }
    return false;
  }

  std::vector<Block> blocks_;
  T threshold_;
  c10::function_ref<bool(uint32_t, uint32_t)> shapes_overlap_;
  int64_t work_ = 0;
};

// If two boxes have an IoU above t >= 0, the smaller area is more than t times the larger, and on each axis they share
// more than t / (1 + t) of the sum of their sides. So their cores meet: the boxes less that fraction at each edge.
template <typename T>
class Reach {
 public:
  explicit Reach(const Suppression& rule)
      : area_ratio_(static_cast<T>(greater(0.0, rule.iou_threshold * 0.999 - 1e-6))),  // room for rounding
        inset_(rule.shapes_overlap ? 0 : area_ratio_ / (1 + area_ratio_)) {}

  T area_ratio() const { return area_ratio_; }
  T core_fraction() const { return 1 - 2 * inset_; }

  Box<T> core(const Candidate<T>& candidate) const {
    const Box<T>& box = candidate.box;
    const T inset = candidate.area < T(1e-30) ? 0 : inset_;  // near underflow, a computed IoU can be far off
    const T dx = inset * box.width(), dy = inset * box.height();
    return {box.x1 + dx, box.y1 + dy, box.x2 - dx, box.y2 - dy};
  }

 private:
  T area_ratio_, inset_;
};

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
