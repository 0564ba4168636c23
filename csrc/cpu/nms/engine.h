// The steps that nms, batched_nms, multiclass_nms, nms_rotated, nms_groups and fast_nms share.
//
// Candidates are radix-sorted by score and split by class, and the classes go to threads, which run simd/nms.cpp. With
// `max_output`, only the best few candidates are selected from, and that set is widened if too few of them survive.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "cpu/base/radix_sort.h"
#include "cpu/base/scratch.h"
#include "cpu/nms/simd/nms.h"

namespace mylib::cpu {

// A box's index under a key that is smaller for a better score.
using Scored = Keyed<uint32_t>;

// Fills `scored` with the indices from 0 to `count` - 1. Among equal keys the lower index comes first.
void key_scores(const float* scores, int64_t count, Scored* scored);
void key_scores(const double* scores, int64_t count, Scored* scored);

// `key_scores` of a tensor of any floating dtype.
Scratch<Scored> keyed_scores(const at::Tensor& scores);

// Positions sorted by label, those of one label in their first order, and where each label's run starts and ends.
struct Groups {
  Scratch<uint32_t> order;
  std::vector<int64_t> bounds;

  int64_t size() const { return static_cast<int64_t>(bounds.size()) - 1; }
};

// Groups the positions in `scored` by `labels[scored[position].index]`; null labels make one group.
Groups group_by_label(const Scored* scored, int64_t count, const int64_t* labels);

// What is selected from, by index: upright boxes, or other shapes through their envelopes.
template <typename T>
struct NmsInput {
  const Box<T>* boxes;
  const int64_t* labels = nullptr;
  const T* shape_areas = nullptr;  // NaN for a shape that takes no part
  c10::function_ref<bool(uint32_t, uint32_t)> shapes_overlap = {};
  bool dropped_boxes_suppress = false;  // Fast NMS
  OverlapMode mode = OverlapMode::kUnion;
  uint32_t* leaders = nullptr;  // as in Suppression
};

// Suppression among all of `scored`. Moves the survivors to its front, best first, and returns how many they are.
template <typename T>
int64_t select_among(Scored* scored, int64_t count, const NmsInput<T>& input, double iou_threshold, int64_t max_output);

// `select_among` in steps, so that the classes of several lists can share the threads.
template <typename T>
class Selection {
 public:
  Selection(Scored* scored, int64_t count, const NmsInput<T>& input, double iou_threshold, int64_t max_output);

  int64_t classes() const { return groups_.size(); }
  bool is_worth_threads() const;

  // Selects in each class that `next` gives, until it returns false. Threads may do so for different classes at once.
  void select_classes(c10::function_ref<bool(int64_t&)> next) const;

  // The same for every class, on as many threads as are worth it.
  void select_all_classes() const;

  int64_t move_survivors_to_front() const;

 private:
  Scored* scored_;
  int64_t count_, max_output_, largest_class_ = 0;
  NmsInput<T> input_;
  double iou_threshold_;
  Groups groups_;
  Scratch<bool> keep_;
};

// The ever larger sets of `select_from_the_top`, likewise in steps.
class BestCandidates {
 public:
  BestCandidates(Scored* scored, int64_t count, int64_t max_output);

  // Once this is true, `kept()` survivors are at the front of `scored`.
  bool is_done() const { return done_; }
  int64_t kept() const { return kept_; }

  // Select from this set, and then `accept` the number of survivors.
  std::pair<Scored*, int64_t> next_set();
  void accept(int64_t kept);

 private:
  static constexpr int64_t kSampleSize = 256;

  Scored *scored_, *set_ = nullptr;
  int64_t count_, max_output_, wanted_, set_size_ = 0, kept_ = 0;
  bool done_;
  Scratch<Scored> sample_, best_;
};

// Calls `select` on ever larger sets of the best of `scored`, until it finds `max_output` survivors or has seen all.
// Since no box affects a better one, that gives the first survivors of the whole. `select` works as `select_among`.
int64_t select_from_the_top(Scored* scored, int64_t count, int64_t max_output,
                            c10::function_ref<int64_t(Scored*, int64_t)> select);

// The whole of an operator that selects from one list: the survivors' indices, best first.
template <typename T>
at::Tensor kept_indices(const NmsInput<T>& input, const at::Tensor& scores, double iou_threshold,
                        std::optional<int64_t> max_output);

// The whole of nms_groups: for each box, the index of the best kept box that suppresses it, or its own.
template <typename T>
at::Tensor leader_indices(NmsInput<T> input, const at::Tensor& scores, double iou_threshold);

}  // namespace mylib::cpu
