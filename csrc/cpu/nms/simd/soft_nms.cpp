// Boxes sit in a k-d tree whose nodes know the bounds and the best score under them. A pick is read off the root, and
// visits only the leaves that it overlaps, so the time is close to linear in a scene of many objects.
#include "cpu/nms/simd/soft_nms.h"

#include <vector>

#include "cpu/boxes/simd/box_lanes.h"

namespace mylib::cpu {
namespace {

template <typename T>
class Tournament {
 public:
  static constexpr int64_t kLeafSize = 32;

  Tournament(const IndexedBox<T>* boxes, int64_t count, const double* scores, const SoftDecay<T>& decay)
      : decay_(decay), leaves_(ceil_div(count, kLeafSize)) {
    while (first_leaf_ < static_cast<int64_t>(leaves_.size())) first_leaf_ *= 2;
    nodes_.resize(2 * first_leaf_);
    for (int64_t slot = 0; slot < count; ++slot) {
      const auto& [box, index] = boxes[slot];
      Leaf& leaf = leaves_[slot / kLeafSize];
      leaf.boxes[slot % kLeafSize / kLanes<T>].set(slot % kLanes<T>, box, area_of(box));
      leaf.contenders[slot % kLeafSize] = {scores[index], index};
      leaf.running |= 1u << slot % kLeafSize;
      if (area_of(box) > 0) nodes_[first_leaf_ + slot / kLeafSize].cover(box);
    }
    for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) elect_in_leaf(leaf);
    for (int64_t node = first_leaf_ - 1; node > 0; --node) {
      nodes_[node].cover(nodes_[2 * node].bounds);
      nodes_[node].cover(nodes_[2 * node + 1].bounds);
      elect_from_children(node);
    }
  }

  Contender best() const { return nodes_[1].best; }
  uint32_t best_slot() const { return nodes_[1].slot; }

  // Takes the best, whose box is `box`, out of the running and lowers the scores around it.
  void take_best(const Box<T>& box) {
    const int64_t slot = best_slot(), leaf = slot / kLeafSize;
    leaves_[leaf].running &= ~(1u << slot % kLeafSize);
    elect_in_leaf(leaf);
    for (int64_t node = (first_leaf_ + leaf) / 2; node > 0; node /= 2) elect_from_children(node);
    lower_scores(1, box);
  }

 private:
  struct Leaf {
    BoxLanes<T> boxes[kLeafSize / kLanes<T>];
    Contender contenders[kLeafSize];
    uint32_t running = 0;  // a bit for each contender
  };

  struct Node {
    void cover(const Box<T>& box) {
      bounds = {lesser(bounds.x1, box.x1), lesser(bounds.y1, box.y1), greater(bounds.x2, box.x2),
                greater(bounds.y2, box.y2)};
    }

    Box<T> bounds{INFINITY, INFINITY, -INFINITY, -INFINITY};
    Contender best = Contender::none();
    uint32_t slot = 0;
  };

  void elect_in_leaf(int64_t position) {
    const Leaf& leaf = leaves_[position];
    Contender best = Contender::none();
    int best_lane = 0;
    for (uint32_t lanes = leaf.running; lanes;) {
      const int lane = pop_lane(lanes);
      if (leaf.contenders[lane].beats(best)) best = leaf.contenders[lane], best_lane = lane;
    }
    nodes_[first_leaf_ + position].best = best;
    nodes_[first_leaf_ + position].slot = static_cast<uint32_t>(position * kLeafSize + best_lane);
  }

  void elect_from_children(int64_t node) {
    const Node& winner = nodes_[2 * node + nodes_[2 * node + 1].best.beats(nodes_[2 * node].best)];
    nodes_[node].best = winner.best;
    nodes_[node].slot = winner.slot;
  }

  void lower_scores(int64_t position, const Box<T>& box) {
    const Node& node = nodes_[position];
    const Box<T>& bounds = node.bounds;
    const bool meets = (bounds.x1 < box.x2) & (box.x1 < bounds.x2) & (bounds.y1 < box.y2) & (box.y1 < bounds.y2);
    if (!(meets & node.best.exists())) return;
    if (position >= first_leaf_) return lower_scores_in_leaf(position - first_leaf_, box);
    lower_scores(2 * position, box);
    lower_scores(2 * position + 1, box);
    elect_from_children(position);
  }

  void lower_scores_in_leaf(int64_t position, const Box<T>& box) {
    Leaf& leaf = leaves_[position];
    T ious[kLeafSize];
    uint32_t hit = 0;
    for (int64_t lane = 0; lane < kLeafSize; lane += kLanes<T>) {
      const BoxLanes<T>& boxes = leaf.boxes[lane / kLanes<T>];
      const Vec<T> iou = boxes.iou(boxes.shared_area(box), area_of(box));
      iou.store(ious + lane);
      hit |= true_lanes(iou > Vec<T>(decay_.harmless_iou)) << lane;
    }
    hit &= leaf.running;
    bool best_may_change = (hit >> nodes_[first_leaf_ + position].slot % kLeafSize) & 1;
    while (hit) {
      const int lane = pop_lane(hit);
      double& score = leaf.contenders[lane].score;
      best_may_change |= score < 0;  // a negative score rises
      score *= decay_.factor(ious[lane]);
      leaf.running &= ~(uint32_t{!decay_.survives(score)} << lane);
    }
    if (best_may_change) elect_in_leaf(position);
  }

  SoftDecay<T> decay_;
  std::vector<Leaf> leaves_;
  std::vector<Node> nodes_;  // the root is 1, and the children of n are 2n and 2n + 1
  int64_t first_leaf_ = 1;
};

}  // namespace

template <Isa isa, typename T>
int64_t SoftNmsKernels<isa, T>::select(IndexedBox<T>* boxes, int64_t count, const double* scores,
                                       const SoftDecay<T>& decay, int64_t max_output, Contender* picks) {
  sort_into_kd_order(boxes, count, Tournament<T>::kLeafSize);
  Tournament<T> tournament(boxes, count, scores, decay);
  int64_t taken = 0;
  while (taken < max_output && tournament.best().exists()) {
    picks[taken++] = tournament.best();
    tournament.take_best(boxes[tournament.best_slot()].box);
  }
  return taken;
}

template struct SoftNmsKernels<kIsa, float>;
template struct SoftNmsKernels<kIsa, double>;

}  // namespace mylib::cpu
