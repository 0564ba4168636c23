// Weighted boxes fusion. Classes go to threads, and each takes its boxes from the best score down.
//
// To find the fused box that a box overlaps most, the class's boxes are first laid out as the leaves of a k-d tree. A
// fused box lives in the leaf of its first member. It moves as members join, so each node above it has bounds that grow
// to cover every place where its core (common/suppression.h) has been. A search enters only the nodes whose bounds meet
// the core of the new box.
#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "common/box_fusion.h"
#include "common/suppression.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/nms/engine.h"
#include "cpu/nms/kd_order.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"
#include "ops/nms/fusion.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kFewestBoxesForThreads = 512;

// The fused boxes of one class.
class FusionTree {
 public:
  // `members` are best first, and all can fuse.
  FusionTree(const std::vector<ScoredBox>& members, double iou_threshold)
      : members_(members),
        iou_threshold_(iou_threshold),
        reach_(iou_threshold, OverlapMode::kUnion, false),
        leaf_of_(members.size()),
        slots_(members.size()) {
    const auto count = static_cast<int64_t>(members.size());
    const Scratch<IndexedBox<double>> order(count);
    for (int64_t i = 0; i < count; ++i) order[i] = {members[i].box, static_cast<uint32_t>(i)};
    sort_into_kd_order(order.data(), count, kLeafSize);
    for (int64_t i = 0; i < count; ++i) leaf_of_[order[i].index] = static_cast<uint32_t>(i / kLeafSize);
    while (leaves_ * kLeafSize < count) leaves_ *= 2;
    bounds_.assign(2 * leaves_, {INFINITY, INFINITY, -INFINITY, -INFINITY});
    filled_.assign(leaves_, 0);
  }

  // Adds the member to the fused box that it overlaps most, or starts a new one with it.
  void add(int64_t member) {
    const ScoredBox& box = members_[member];
    Search search{box.box, core_of(box.box), {iou_threshold_, BestMatch::kNone}, 0};
    look_under(kRoot, search);
    if (search.best.seniority == BestMatch::kNone) {
      search.slot = leaf_of_[member] * kLeafSize + filled_[leaf_of_[member]]++;
      slots_[search.slot] = {{}, FusedBox::from(box), member};
    } else {
      slots_[search.slot].fused.add(box);
    }
    const Box<double> core = slots_[search.slot].core = core_of(slots_[search.slot].fused.box);
    for (int64_t node = leaves_ + search.slot / kLeafSize; node >= kRoot; node /= 2) {
      Box<double>& bounds = bounds_[node];
      bounds = {lesser(bounds.x1, core.x1), lesser(bounds.y1, core.y1), greater(bounds.x2, core.x2),
                greater(bounds.y2, core.y2)};
    }
  }

  // Calls `visit(first member, fused box)`.
  template <typename Visit>
  void for_each(Visit visit) const {
    for (int64_t leaf = 0; leaf < leaves_; ++leaf) {
      for (int64_t i = leaf * kLeafSize; i < leaf * kLeafSize + filled_[leaf]; ++i) {
        visit(slots_[i].first_member, slots_[i].fused);
      }
    }
  }

 private:
  static constexpr int64_t kLeafSize = 64;
  static constexpr int64_t kRoot = 1;  // node n has the children 2n and 2n + 1

  struct Slot {
    Box<double> core;
    FusedBox fused;
    int64_t first_member;
  };

  struct Search {
    Box<double> box, core;
    BestMatch best;
    int64_t slot;
  };

  // Under a negative threshold, boxes fuse from any distance.
  Box<double> core_of(const Box<double>& box) const {
    return iou_threshold_ < 0 ? Box<double>{0, 0, 0, 0} : reach_.core(box, area_of(box));
  }

  void look_under(int64_t node, Search& search) const {
    if (node < leaves_) {
      if (boxes_meet(bounds_[2 * node], search.core)) look_under(2 * node, search);
      if (boxes_meet(bounds_[2 * node + 1], search.core)) look_under(2 * node + 1, search);
      return;
    }
    const int64_t first = (node - leaves_) * kLeafSize, end = first + filled_[node - leaves_];
    for (int64_t slot = first; slot < end; ++slot) {
      if (!boxes_meet(slots_[slot].core, search.core)) continue;
      const BestMatch match{box_iou(slots_[slot].fused.box, search.box), slots_[slot].first_member};
      if (search.best.loses_to(match)) search.best = match, search.slot = slot;
    }
  }

  const std::vector<ScoredBox>& members_;
  double iou_threshold_;
  Reach<double> reach_;
  int64_t leaves_ = 1;
  Scratch<uint32_t> leaf_of_;
  Scratch<Slot> slots_;  // kLeafSize for each leaf, of which the first `filled_[leaf]` are in use
  std::vector<Box<double>> bounds_;
  std::vector<int32_t> filled_;
};

std::tuple<at::Tensor, at::Tensor, at::Tensor> fuse_boxes(const at::Tensor& given_boxes, const at::Tensor& given_scores,
                                                          double iou_threshold, const std::optional<at::Tensor>& idxs,
                                                          int64_t models) {
  checks::check_fuse_boxes(given_boxes, given_scores, idxs, models);
  const FusionRows rows(given_boxes, given_scores);
  auto* boxes = static_cast<Box<double>*>(rows.boxes.mutable_data_ptr());
  double* scores = rows.scores.mutable_data_ptr<double>();
  const int64_t count = rows.scores.numel();
  const Scratch<Scored> ranked = keyed_scores(given_scores);
  sort_by_key(ranked.data(), count);
  const Groups classes = group_by_label(ranked.data(), count, labels_or_null(class_labels(idxs)));

  const auto write = [&](uint32_t row, const FusedBox& fused) {
    boxes[row] = fused.box;
    scores[row] = fused.score(models);
  };
  const auto fuse_class = [&](int64_t group) {
    std::vector<ScoredBox> members;
    std::vector<uint32_t> member_rows;
    for (int64_t i = classes.bounds[group]; i < classes.bounds[group + 1]; ++i) {
      const uint32_t row = ranked[classes.order[i]].index;
      const ScoredBox box = ScoredBox::from(boxes[row], scores[row]);
      scores[row] = kNoFusedBox;
      if (box.can_fuse()) {
        members.push_back(box);
        member_rows.push_back(row);
      } else if (!box.is_left_out()) {
        write(row, FusedBox::from(box));
      }
    }
    FusionTree tree(members, iou_threshold);
    for (size_t member = 0; member < members.size(); ++member) tree.add(member);
    tree.for_each([&](int64_t first_member, const FusedBox& fused) { write(member_rows[first_member], fused); });
  };
  parallel_tasks(classes.size(), fuse_class, count >= kFewestBoxesForThreads);

  std::vector<Keyed<uint64_t>> fused;
  for (int64_t row = 0; row < count; ++row) {
    if (!(scores[row] < 0)) fused.push_back({score_key(scores[row]), static_cast<uint32_t>(row)});
  }
  sort_by_key(fused.data(), fused.size());
  const at::Tensor order = empty_output({static_cast<int64_t>(fused.size())}, at::kLong);
  std::transform(fused.begin(), fused.end(), order.mutable_data_ptr<int64_t>(), [](auto item) { return item.index; });
  return rows.results(order, given_boxes, given_scores, idxs);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("fuse_boxes", TORCH_FN(fuse_boxes));
}

}  // namespace mylib::cpu
