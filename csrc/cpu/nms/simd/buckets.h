// What the indices of kept boxes are made of: buckets of boxes.
#pragma once

#include <array>
#include <vector>

#include "cpu/base/scratch.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/boxes/simd/box_lanes.h"
#include "cpu/nms/simd/nms.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// Lists of kept boxes, each a chain of vector-wide blocks with the oldest boxes first. Plain NMS has code
// of its own, since the mere chance of a call in its loops would cost it a tenth of its speed.
template <typename T, bool kIsPlain>
class Buckets {
 public:
  Buckets(int64_t count, const Suppression& rule) : threshold_(iou_threshold_as<T>(rule.iou_threshold)), rule_(rule) {
    if (rule.shapes_overlap && threshold_ > 0) threshold_ *= T(0.999);  // room for the rounding of an upper bound
    blocks_.reserve(3 * count + 8);
    advise_huge_pages(blocks_.data(), blocks_.capacity() * sizeof(Block));
    blocks_.resize(count);
    if (!kIsPlain) ranks_.resize(count);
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
    if (!kIsPlain) ranks_[last][block.size] = candidate.rank;
    block.boxes.set(block.size++, candidate.box, candidate.area);
  }

 private:
  struct alignas(64) Block {
    Block() {}  // NOLINT: a defaulted constructor would zero the block first

    BoxLanes<T> boxes;
    uint32_t size = 0;
    uint32_t next = 0, last = 0;  // 0 for none; only a bucket's first block knows the last
  };

  C10_NOINLINE uint32_t extend(uint32_t bucket, uint32_t last) {
    blocks_.emplace_back();
    if (!kIsPlain) ranks_.emplace_back();
    return blocks_[bucket].last = blocks_[last].next = static_cast<uint32_t>(blocks_.size() - 1);
  }

  C10_ALWAYS_INLINE bool block_suppresses(const Block& block, const Candidate<T>& candidate) {
    ++work_;
    if constexpr (!kIsPlain) return suppresses_by_any_rule(block, candidate);
    return true_lanes(block.boxes.iou(block.boxes.shared_area(candidate.box), candidate.area) > Vec<T>(threshold_));
  }

  // With `leaders` a suppressor is noted there, and the answer is no, so that the search goes on for a better one.
  bool suppresses_by_any_rule(const Block& block, const Candidate<T>& candidate) const {
    const Vec<T> kept_area = Vec<T>::loadu(block.boxes.area), area(candidate.area);
    Vec<T> shared = block.boxes.shared_area(candidate.box);
    // Two shapes share no more than their envelopes do, nor than the smaller one's area.
    if (rule_.shapes_overlap) shared = lesser(shared, lesser(kept_area, area));
    uint32_t lanes = true_lanes(overlap_from(shared, kept_area, area, rule_.mode) > Vec<T>(threshold_));
    while (lanes) {
      const uint32_t rank = ranks_[&block - blocks_.data()][pop_lane(lanes)];
      if (rule_.leaders && rank >= rule_.leaders[candidate.rank]) continue;
      if (rule_.shapes_overlap && !rule_.shapes_overlap(rank, candidate.rank)) continue;
      if (!rule_.leaders) return true;
      rule_.leaders[candidate.rank] = rank;
    }
    return false;
  }

  std::vector<Block> blocks_;
  std::vector<std::array<uint32_t, kLanes<T>>> ranks_;  // of each block's boxes; kept apart so that blocks stay small
  T threshold_;
  const Suppression& rule_;
  int64_t work_ = 0;
};

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
