// Greedy suppression. Each candidate is tested against kept boxes only, a vector of them at a time. (Fast NMS
// files the dropped boxes with the kept ones, and is otherwise the same.)
//
// The kept boxes start in a plain list. Once there are many they move to a hashed grid (grid.h, sized by ../cells.h),
// and on to a k-d tree (tree.h) if the grid turns out to cost too much. An index only chooses which pairs to test; the
// test is the same, so all three give one result. A small class needs none of them.
#include "cpu/nms/simd/nms.h"

#include <algorithm>
#include <new>

#include "cpu/nms/simd/buckets.h"
#include "cpu/nms/simd/grid.h"
#include "cpu/nms/simd/tree.h"

namespace mylib::cpu {
namespace {

template <typename T, bool kIsPlain>
class KeptList {
 public:
  KeptList(const Candidate<T>* candidates, int64_t count, const Suppression& rule)
      : candidates_(candidates), list_(1, rule) {
    // Under a negative threshold, boxes suppress each other from any distance.
    const bool grid_can_pay = rule.iou_threshold >= 0 && count > 384 && rule.most_filed(count) > 128;
    capacity_ = grid_can_pay ? 64 : count;
  }

  bool overloaded(int64_t /*done*/, int64_t kept) const { return kept > capacity_; }
  bool suppresses(int64_t i) { return list_.any_suppresses(candidates_[i]); }
  void add(int64_t i) { list_.add(0, candidates_[i]); }

 private:
  const Candidate<T>* candidates_;
  Buckets<T, kIsPlain> list_;
  int64_t capacity_;
};

constexpr int64_t kFewBoxes = 128;

// Plain greedy suppression with the kept boxes on the stack. For a small class, an index's allocation is much of the
// cost.
template <typename T>
void select_among_few(const Candidate<T>* candidates, int64_t count, const Suppression& rule, bool* keep) {
  union Blocks {
    Blocks() {}  // NOLINT: a block is set up only when it is needed
    BoxLanes<T> lanes[kFewBoxes / kLanes<T>];
  } blocks;
  const Vec<T> threshold(iou_threshold_as<T>(rule.iou_threshold));
  int64_t kept = 0;
  for (int64_t i = 0; i < count && kept < rule.max_output; ++i) {
    const Candidate<T>& candidate = candidates[i];
    const auto suppresses = [&](const BoxLanes<T>& block) {
      return true_lanes(block.iou(block.shared_area(candidate.box), candidate.area) > threshold) != 0;
    };
    if (std::any_of(blocks.lanes, blocks.lanes + ceil_div<int64_t>(kept, kLanes<T>), suppresses)) continue;
    if (kept % kLanes<T> == 0) new (&blocks.lanes[kept / kLanes<T>]) BoxLanes<T>();
    blocks.lanes[kept / kLanes<T>].set(kept % kLanes<T>, candidate.box, candidate.area);
    keep[candidate.rank] = true;
    ++kept;
  }
}

// Carries on after the first `done` candidates with a new index. False if the index gave up.
template <template <typename, bool> class Index, bool kIsPlain, typename T>
C10_NOINLINE bool select_with(const Candidate<T>* candidates, int64_t count, const Suppression& rule, bool* keep,
                              int64_t& done) {
  Index<T, kIsPlain> index(candidates, count, rule);
  const int64_t resumed = done, max_output = rule.max_output;
  const bool files_all = rule.dropped_boxes_suppress;
  const uint32_t* leaders = kIsPlain ? nullptr : rule.leaders;
  const auto is_suppressed = [&](int64_t i) {
    return index.suppresses(i) || (leaders && leaders[candidates[i].rank] != candidates[i].rank);
  };
  int64_t kept = 0;
  for (int64_t i = 0; i < count && kept < max_output; ++i) {
    const bool takes_part = candidates[i].area == candidates[i].area;
    if (i >= resumed && index.overloaded(i, files_all ? i : kept)) {
      done = i;
      return false;
    }
    const bool survives = i < resumed ? keep[candidates[i].rank] : !(takes_part && is_suppressed(i));
    if (!survives && !files_all) continue;
    if (takes_part) index.add(i);
    keep[candidates[i].rank] = survives;
    kept += survives;
  }
  return true;
}

template <bool kIsPlain, typename T>
void select_with_each_index(const Candidate<T>* candidates, int64_t count, const Suppression& rule, bool* keep) {
  int64_t done = 0;
  if (select_with<KeptList, kIsPlain>(candidates, count, rule, keep, done)) return;
  if (select_with<KeptGrid, kIsPlain>(candidates, count, rule, keep, done)) return;
  select_with<KeptTree, kIsPlain>(candidates, count, rule, keep, done);
}

}  // namespace

template <Isa isa, typename T>
void NmsKernels<isa, T>::select(const Candidate<T>* candidates, int64_t count, const Suppression& rule, bool* keep) {
  if (count == 1 || !(rule.iou_threshold < 1)) {
    for (int64_t i = 0; i < count; ++i) keep[candidates[i].rank] = true;
    return;
  }
  if (count <= kFewBoxes && rule.is_plain() && !rule.dropped_boxes_suppress) {
    return select_among_few(candidates, count, rule, keep);
  }
  (rule.is_plain() ? select_with_each_index<true, T> : select_with_each_index<false, T>)(candidates, count, rule, keep);
}

template struct NmsKernels<kIsa, float>;
template struct NmsKernels<kIsa, double>;

}  // namespace mylib::cpu
