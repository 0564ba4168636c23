// Anchors that are adjacent in the tensor are usually close in the image. So a block of them is loaded into the lanes
// of a vector, and compared only with the true boxes that touch the box around the block: every other IoU is 0. A box
// whose area is not finite can give NaN with any other, so it is compared with all of them, one pair at a time.
#include "cpu/assign/simd/match_boxes.h"

#include <c10/util/bit_cast.h>

#include <algorithm>

#include "cpu/boxes/simd/box_lanes.h"

namespace mylib::cpu {
namespace {

// Lanes carry an index as the bits of a T, which only blends touch.
template <typename T>
using IndexBits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

template <typename T, typename Combine>
C10_ALWAYS_INLINE T across_lanes(Vec<T> values, Combine combine) {
  return at::vec::vec_reduce_all<T>(combine, values);
}

template <typename T>
C10_ALWAYS_INLINE T least_lane(Vec<T> values) {
  return across_lanes<T>(values, [](Vec<T> a, Vec<T> b) { return lesser(a, b); });
}

template <typename T>
C10_ALWAYS_INLINE T greatest_lane(Vec<T> values) {
  return across_lanes<T>(values, [](Vec<T> a, Vec<T> b) { return greater(a, b); });
}

// Calls `visit` with the index of each true box that may overlap something in `envelope`, in ascending order.
template <typename T, typename Visit>
C10_ALWAYS_INLINE void for_near_truth(const Matching<T>& matching, const Box<T>& envelope, Visit visit) {
  using V = Vec<T>;
  const int64_t stride = round_up(matching.truth_count, Matching<T>::kReachPadding);
  const bool meets_all = envelope.x1 != envelope.x1;
  for (int64_t first = 0; first < matching.truth_count; first += kLanes<T>) {
    const auto row = [&](int corner) { return V::loadu(matching.reach + corner * stride + first); };
    uint32_t near = meets_all ? (1u << std::min(kLanes<T>, matching.truth_count - first)) - 1
                              : true_lanes<T>((row(0) < V(envelope.x2)) & (row(1) < V(envelope.y2)) &
                                              (row(2) > V(envelope.x1)) & (row(3) > V(envelope.y1)));
    while (near) visit(first + pop_lane(near));
  }
}

template <typename T>
class Block {
  using V = Vec<T>;

 public:
  // The last anchor fills the spare lanes.
  Block(const Box<T>* anchors, int64_t count) {
    for (int64_t i = 0; i < kAnchorsPerBlock; ++i) {
      const Box<T>& box = anchors[std::min(i, count - 1)];
      x1_[i] = box.x1, y1_[i] = box.y1, x2_[i] = box.x2, y2_[i] = box.y2;
    }
    Box<V> bounds = lanes(0);
    V finite = V(0) == V(0);
    for (int64_t i = 0; i < kAnchorsPerBlock; i += kLanes<T>) {
      const Box<V> box = lanes(i);
      bounds = {lesser(bounds.x1, box.x1), lesser(bounds.y1, box.y1), greater(bounds.x2, box.x2),
                greater(bounds.y2, box.y2)};
      const V area = area_of(box);
      finite = finite & (area.abs() < V(INFINITY));
      area.store(area_ + i);
      V(0).store(best_iou_ + i);
      V(0).store(best_truth_ + i);
    }
    all_finite_ = finite.zero_mask() == 0;
    envelope_ = {all_finite_ ? least_lane(bounds.x1) : T(NAN), least_lane(bounds.y1), greatest_lane(bounds.x2),
                 greatest_lane(bounds.y2)};
  }

  const Box<T>& envelope() const { return envelope_; }

  // Makes the true box the best of the anchors that it suits better, and returns its highest IoU.
  C10_ALWAYS_INLINE T offer(const Box<T>& truth, int64_t index) {
    const T tag = c10::bit_cast<T>(static_cast<IndexBits<T>>(index));
    if (!all_finite_ || !has_finite_area(truth)) return offer_pair_by_pair(truth, tag);
    const Box<V> box{V(truth.x1), V(truth.y1), V(truth.x2), V(truth.y2)};
    const V area(area_of(truth));
    V highest(0);
    for (int64_t i = 0; i < kAnchorsPerBlock; i += kLanes<T>) {
      // The NaN of 0 / 0 wins no comparison, just as the 0 that it stands for.
      const V iou = iou_from(shared_area(box, lanes(i)), area, V::loadu(area_ + i)), best = V::loadu(best_iou_ + i);
      select(iou > best, V(tag), V::loadu(best_truth_ + i)).store(best_truth_ + i);
      greater(best, iou).store(best_iou_ + i);
      highest = greater(highest, iou);
    }
    return greatest_lane(highest);
  }

  void write(int64_t count, int64_t* matches, T* ious) const {
    for (int64_t i = 0; i < count; ++i) matches[i] = c10::bit_cast<IndexBits<T>>(best_truth_[i]);
    std::copy_n(best_iou_, count, ious);
  }

 private:
  C10_ALWAYS_INLINE Box<V> lanes(int64_t i) const {
    return {V::loadu(x1_ + i), V::loadu(y1_ + i), V::loadu(x2_ + i), V::loadu(y2_ + i)};
  }

  C10_NOINLINE T offer_pair_by_pair(const Box<T>& truth, T tag) {
    T highest = 0;
    for (int64_t i = 0; i < kAnchorsPerBlock; ++i) {
      const T iou = matching_iou(truth, {x1_[i], y1_[i], x2_[i], y2_[i]});
      if (outranks(iou, best_iou_[i])) best_iou_[i] = iou, best_truth_[i] = tag;
      if (outranks(iou, highest)) highest = iou;
    }
    return highest;
  }

  alignas(64) T x1_[kAnchorsPerBlock], y1_[kAnchorsPerBlock], x2_[kAnchorsPerBlock], y2_[kAnchorsPerBlock];
  alignas(64) T area_[kAnchorsPerBlock], best_iou_[kAnchorsPerBlock], best_truth_[kAnchorsPerBlock];
  Box<T> envelope_;
  bool all_finite_;
};

}  // namespace

template <Isa isa, typename T>
void MatchKernels<isa, T>::find_best(const Matching<T>& matching, int64_t block, Peak<T>* peaks) {
  const int64_t first = block * kAnchorsPerBlock, count = std::min(kAnchorsPerBlock, matching.anchor_count - first);
  Block<T> anchors(matching.anchors + first, count);
  matching.envelopes[block] = anchors.envelope();
  for_near_truth(matching, anchors.envelope(), [&](int64_t index) {
    const T highest = anchors.offer(matching.truth[index], index);
    if (peaks) peaks[index].include({highest, block, block});
  });
  anchors.write(count, matching.matches + first, matching.ious + first);
}

template <Isa isa, typename T>
void MatchKernels<isa, T>::apply_thresholds(const Matching<T>& matching, int64_t block, const Peak<T>* peaks) {
  static_assert(kAnchorsPerBlock <= 64, "an anchor has one bit of `spared`");
  const int64_t first = block * kAnchorsPerBlock, count = std::min(kAnchorsPerBlock, matching.anchor_count - first);
  const T high = matching.high_threshold, low = matching.low_threshold;
  const T* ious = matching.ious + first;
  uint64_t spared = 0;
  if (peaks) {
    for_near_truth(matching, matching.envelopes[block], [&](int64_t index) {
      const Peak<T>& peak = peaks[index];
      if (!claims_anchors(peak.iou) || peak.iou >= high) return;
      if (block < peak.first_block || block > peak.last_block) return;
      for (int64_t i = 0; i < count; ++i) {
        if (ious[i] >= peak.iou && matching_iou(matching.truth[index], matching.anchors[first + i]) == peak.iou) {
          spared |= uint64_t{1} << i;
        }
      }
    });
  }
  int64_t* matches = matching.matches + first;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t marked = match_by_thresholds(matches[i], ious[i], high, low);
    matches[i] = spared >> i & 1 ? matches[i] : marked;
  }
}

template struct MatchKernels<kIsa, float>;
template struct MatchKernels<kIsa, double>;

}  // namespace mylib::cpu
