#pragma once

#include <vector>

#include "cpu/base/scratch.h"
#include "cpu/nms/kd_order.h"
#include "cpu/nms/simd/buckets.h"

namespace mylib::cpu {
inline namespace CPU_CAPABILITY {

// Kept boxes in a balanced tree with a vector of children a node. Its shape is fixed beforehand from all candidates,
// and its bounds cover the kept ones only. It is several times slower than a grid that fits, but fits any boxes.
template <typename T, bool kIsPlain>
class KeptTree {
 public:
  KeptTree(const Candidate<T>* candidates, int64_t count, const Suppression& rule)
      : candidates_(candidates), reach_(rule.reach<T>()), leaves_(ceil_div(count, kLeafSize), rule), leaf_of_(count) {
    const Scratch<IndexedBox<T>> order(count);
    int64_t proper = 0;
    for (int64_t i = 0; i < count; ++i) {
      if (candidates[i].area > 0) order[proper++] = {candidates[i].box, static_cast<uint32_t>(i)};
    }
    sort_into_kd_order(order.data(), proper, kLeafSize);
    for (int64_t i = 0; i < proper; ++i) leaf_of_[order[i].index] = static_cast<uint32_t>(i / kLeafSize);

    int64_t width = ceil_div(count, kLeafSize), total = 0;
    do {
      width = ceil_div(width, kLanes<T>);
      level_starts_[height_++] = total;
      total += width;
    } while (width > 1);
    nodes_.resize(total);
  }

  bool overloaded(int64_t /*done*/, int64_t /*kept*/) const { return false; }

  bool suppresses(int64_t i) {
    const Candidate<T>& candidate = candidates_[i];
    return leaves_.suppress(leaf_of_[i], candidate) ||
           search(height_ - 1, 0, candidate, reach_.core(candidate.box, candidate.area));
  }

  void add(int64_t i) {
    const Candidate<T>& candidate = candidates_[i];
    const Box<T> core = reach_.core(candidate.box, candidate.area);
    leaves_.add(leaf_of_[i], candidate);
    for (int64_t level = 0, child = leaf_of_[i]; level < height_; ++level, child /= kLanes<T>) {
      nodes_[level_starts_[level] + child / kLanes<T>].cover(child % kLanes<T>, core, candidate.area);
    }
  }

 private:
  static constexpr int64_t kLeafSize = 32;

  // For each child, the bounds of the cores and of the areas that are kept under it.
  struct alignas(64) Node {
    Node() {
      for (T* lower : {x1, y1, smallest_area}) Vec<T>(INFINITY).store(lower);
      for (T* upper : {x2, y2, largest_area}) Vec<T>(-INFINITY).store(upper);
    }

    void cover(int64_t lane, const Box<T>& core, T area) {
      x1[lane] = lesser(x1[lane], core.x1), x2[lane] = greater(x2[lane], core.x2);
      y1[lane] = lesser(y1[lane], core.y1), y2[lane] = greater(y2[lane], core.y2);
      smallest_area[lane] = lesser(smallest_area[lane], area), largest_area[lane] = greater(largest_area[lane], area);
    }

    T x1[kLanes<T>], y1[kLanes<T>], x2[kLanes<T>], y2[kLanes<T>], smallest_area[kLanes<T>], largest_area[kLanes<T>];
  };

  bool search(int level, int64_t position, const Candidate<T>& candidate, const Box<T>& core) {
    using V = Vec<T>;
    const Node& node = nodes_[level_starts_[level] + position];
    const V ratio(reach_.area_ratio()), area(candidate.area);
    const V near = (V::loadu(node.x1) <= V(core.x2)) & (V::loadu(node.x2) >= V(core.x1)) &
                   (V::loadu(node.y1) <= V(core.y2)) & (V::loadu(node.y2) >= V(core.y1));
    const V alike = (V::loadu(node.largest_area) >= ratio * area) & (area >= ratio * V::loadu(node.smallest_area));
    for (uint32_t lanes = true_lanes(near & alike); lanes;) {
      const int64_t child = position * kLanes<T> + pop_lane(lanes);
      if (level > 0 ? search(level - 1, child, candidate, core) : leaves_.suppress(child, candidate)) return true;
    }
    return false;
  }

  const Candidate<T>* candidates_;
  Reach<T> reach_;
  Buckets<T, kIsPlain> leaves_;
  Scratch<uint32_t> leaf_of_;
  std::vector<Node> nodes_;  // level by level, from the leaves' parents up
  int64_t level_starts_[32];
  int height_ = 0;
};

}  // namespace CPU_CAPABILITY
}  // namespace mylib::cpu
