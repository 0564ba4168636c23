#include "cpu/nms/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "cpu/base/parallel.h"
#include "cpu/base/simd/prefetch.h"
#include "cpu/base/tensors.h"
#include "ops/nms/arguments.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kFewestBoxesForThreads = 2048;
constexpr int64_t kLookAhead = 16;

template <typename Key>
void group_by_key(const Scored* scored, int64_t count, const int64_t* labels, uint64_t lowest, Groups& groups) {
  const Scratch<Keyed<Key>> items(count);
  for (int64_t i = 0; i < count; ++i) {
    items[i] = {static_cast<Key>(labels[scored[i].index] - lowest), static_cast<uint32_t>(i)};
  }
  sort_by_key(items.data(), count);
  for (int64_t i = 0; i < count; ++i) {
    groups.order[i] = items[i].index;
    if (i > 0 && items[i].key != items[i - 1].key) groups.bounds.push_back(i);
  }
}

template <typename T>
Candidate<T> candidate_of(const NmsInput<T>& input, uint32_t index, uint32_t rank, double iou_threshold) {
  const Box<T>& box = input.boxes[index];
  if (input.shape_areas) return {box, input.shape_areas[index], rank};
  return {box, area_in_nms(box, iou_threshold < 0), rank};
}

}  // namespace

void key_scores(const float* scores, int64_t count, Scored* scored) {
  for (int64_t i = 0; i < count; ++i) scored[i] = {score_key(scores[i]), static_cast<uint32_t>(i)};
}

// A double does not fit the key, so its rank stands in for it.
void key_scores(const double* scores, int64_t count, Scored* scored) {
  const Scratch<Keyed<uint64_t>> wide(count);
  for (int64_t i = 0; i < count; ++i) wide[i] = {score_key(scores[i]), static_cast<uint32_t>(i)};
  sort_by_key(wide.data(), count);
  for (int64_t i = 0; i < count; ++i) scored[i] = {static_cast<uint32_t>(i), wide[i].index};
}

Scratch<Scored> keyed_scores(const at::Tensor& scores) {
  const at::Tensor values = in_compute_type(scores);
  Scratch<Scored> scored(values.numel());
  with_compute_type(values.scalar_type(), [&](auto zero) {
    key_scores(values.const_data_ptr<decltype(zero)>(), values.numel(), scored.data());
  });
  return scored;
}

Groups group_by_label(const Scored* scored, int64_t count, const int64_t* labels) {
  Groups groups{Scratch<uint32_t>(count), {0}};
  if (count == 0) return groups;
  if (labels) {
    int64_t lowest = labels[scored[0].index], highest = lowest;
    for (int64_t i = 1; i < count; ++i) {
      lowest = std::min(lowest, labels[scored[i].index]);
      highest = std::max(highest, labels[scored[i].index]);
    }
    const bool narrow = static_cast<uint64_t>(highest) - static_cast<uint64_t>(lowest) <= UINT32_MAX;
    (narrow ? group_by_key<uint32_t> : group_by_key<uint64_t>)(scored, count, labels, lowest, groups);
  } else {
    std::iota(groups.order.data(), groups.order.data() + count, 0u);
  }
  groups.bounds.push_back(count);
  return groups;
}

template <typename T>
Selection<T>::Selection(Scored* scored, int64_t count, const NmsInput<T>& input, double iou_threshold,
                        int64_t max_output)
    : scored_(scored),
      count_(count),
      max_output_(std::min(max_output, count)),
      input_(input),
      iou_threshold_(iou_threshold),
      keep_(count) {
  sort_by_key(scored, count);
  groups_ = group_by_label(scored, count, input.labels);
  std::fill_n(keep_.data(), count, false);
  for (int64_t g = 0; g < groups_.size(); ++g)
    largest_class_ = std::max(largest_class_, groups_.bounds[g + 1] - groups_.bounds[g]);
}

// Very small classes cost less than handing them out does.
template <typename T>
bool Selection<T>::is_worth_threads() const {
  return count_ >= kFewestBoxesForThreads && count_ >= 4 * classes();
}

template <typename T>
void Selection<T>::select_classes(c10::function_ref<bool(int64_t&)> next) const {
  const Scored* scored = scored_;
  const NmsInput<T> input = input_;
  const auto ranks_overlap = [&](uint32_t a, uint32_t b) {
    return input.shapes_overlap(scored[a].index, scored[b].index);
  };
  Suppression rule{iou_threshold_, max_output_};
  if (input.shapes_overlap) rule.shapes_overlap = ranks_overlap;
  rule.dropped_boxes_suppress = input.dropped_boxes_suppress;
  rule.mode = input.mode;
  rule.leaders = input.leaders;

  const Scratch<Candidate<T>> candidates(largest_class_);
  for (int64_t group; next(group);) {
    const uint32_t* ranks = groups_.order.data() + groups_.bounds[group];
    const int64_t size = groups_.bounds[group + 1] - groups_.bounds[group];
    for (int64_t i = 0; i < size; ++i) {
      if (i + kLookAhead < size) prefetch(&input.boxes[scored[ranks[i + kLookAhead]].index], 0, 1);
      candidates[i] = candidate_of(input, scored[ranks[i]].index, ranks[i], rule.iou_threshold);
    }
    with_isa([&](auto isa) { NmsKernels<isa(), T>::select(candidates.data(), size, rule, keep_.data()); });
  }
}

template <typename T>
void Selection<T>::select_all_classes() const {
  const auto work = [&](TaskQueue& tasks) { select_classes([&](int64_t& group) { return tasks.next(group); }); };
  parallel_workers(classes(), work, is_worth_threads());
}

template <typename T>
int64_t Selection<T>::move_survivors_to_front() const {
  int64_t kept = 0;
  for (int64_t rank = 0; rank < count_; ++rank) {
    scored_[kept] = scored_[rank];
    kept += keep_[rank];
  }
  return std::min(kept, max_output_);
}

template class Selection<float>;
template class Selection<double>;

template <typename T>
int64_t select_among(Scored* scored, int64_t count, const NmsInput<T>& input, double iou_threshold,
                     int64_t max_output) {
  const Selection<T> selection(scored, count, input, iou_threshold, max_output);
  selection.select_all_classes();
  return selection.move_survivors_to_front();
}

template int64_t select_among(Scored*, int64_t, const NmsInput<float>&, double, int64_t);
template int64_t select_among(Scored*, int64_t, const NmsInput<double>&, double, int64_t);

BestCandidates::BestCandidates(Scored* scored, int64_t count, int64_t max_output)
    : scored_(scored),
      count_(count),
      max_output_(max_output),
      wanted_(std::max<int64_t>(256, 6 * std::min(max_output, count))),
      done_(count == 0 || max_output == 0) {
  if (done_ || 2 * wanted_ > count) return;
  // Any key is a valid cut, so an estimate from a sample will do.
  sample_ = Scratch<Scored>(kSampleSize);
  for (uint32_t i = 0; i < kSampleSize; ++i) sample_[i] = scored[(uint64_t{i * 0x9E3779B1u} * count) >> 32];
  sort_by_key(sample_.data(), kSampleSize);
  best_ = Scratch<Scored>(count);
}

std::pair<Scored*, int64_t> BestCandidates::next_set() {
  if (2 * wanted_ > count_) return {set_ = scored_, set_size_ = count_};
  const uint32_t cut = sample_[wanted_ * kSampleSize / count_].key;
  Scored* next = set_ = best_.data();
  for (const Scored candidate : at::ArrayRef<Scored>(scored_, count_)) {
    *next = candidate;
    next += candidate.key <= cut;
  }
  return {set_, set_size_ = next - set_};
}

void BestCandidates::accept(int64_t kept) {
  kept_ = kept;
  done_ = kept == max_output_ || set_size_ == count_;
  if (!done_) {
    // Aims past the size at which this rate of survival would be enough.
    const double shortfall = static_cast<double>(max_output_) / kept;
    wanted_ =
        static_cast<int64_t>(std::min<double>(count_, std::max(wanted_, set_size_) * std::max(2.0, 1.5 * shortfall)));
  } else if (set_ != scored_) {
    std::copy_n(set_, kept, scored_);
  }
}

int64_t select_from_the_top(Scored* scored, int64_t count, int64_t max_output,
                            c10::function_ref<int64_t(Scored*, int64_t)> select) {
  BestCandidates best(scored, count, max_output);
  while (!best.is_done()) best.accept(std::apply(select, best.next_set()));
  return best.kept();
}

template <typename T>
at::Tensor kept_indices(const NmsInput<T>& input, const at::Tensor& scores, double iou_threshold,
                        std::optional<int64_t> max_output) {
  const int64_t count = scores.numel(), limit = output_limit(max_output, count);
  const Scratch<Scored> scored = keyed_scores(scores);
  const int64_t kept = select_from_the_top(scored.data(), count, limit, [&](Scored* best, int64_t size) {
    return select_among(best, size, input, iou_threshold, limit);
  });
  at::Tensor indices = empty_output({kept}, at::kLong);
  std::transform(scored.data(), scored.data() + kept, indices.mutable_data_ptr<int64_t>(),
                 [](const Scored& item) { return item.index; });
  return indices;
}

template at::Tensor kept_indices(const NmsInput<float>&, const at::Tensor&, double, std::optional<int64_t>);
template at::Tensor kept_indices(const NmsInput<double>&, const at::Tensor&, double, std::optional<int64_t>);

template <typename T>
at::Tensor leader_indices(NmsInput<T> input, const at::Tensor& scores, double iou_threshold) {
  const int64_t count = scores.numel();
  const Scratch<Scored> scored = keyed_scores(scores);
  const Scratch<uint32_t> leaders(count);
  std::iota(leaders.data(), leaders.data() + count, 0u);
  input.leaders = leaders.data();
  Selection<T>(scored.data(), count, input, iou_threshold, count).select_all_classes();
  at::Tensor indices = empty_output({count}, at::kLong);
  int64_t* leader_of = indices.mutable_data_ptr<int64_t>();
  for (int64_t rank = 0; rank < count; ++rank) leader_of[scored[rank].index] = scored[leaders[rank]].index;
  return indices;
}

template at::Tensor leader_indices(NmsInput<float>, const at::Tensor&, double);
template at::Tensor leader_indices(NmsInput<double>, const at::Tensor&, double);

}  // namespace mylib::cpu
