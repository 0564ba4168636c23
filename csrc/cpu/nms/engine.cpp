#include "cpu/nms/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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
  return {box, is_proper(box) || iou_threshold < 0 ? area_of(box) : T(NAN), rank};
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
int64_t select_among(Scored* scored, int64_t count, const NmsInput<T>& input, double iou_threshold,
                     int64_t max_output) {
  sort_by_key(scored, count);
  const auto ranks_overlap = [&](uint32_t a, uint32_t b) {
    return input.shapes_overlap(scored[a].index, scored[b].index);
  };
  Suppression rule{iou_threshold, std::min(max_output, count)};
  if (input.shapes_overlap) rule.shapes_overlap = ranks_overlap;
  rule.dropped_boxes_suppress = input.dropped_boxes_suppress;

  const Groups groups = group_by_label(scored, count, input.labels);
  const Scratch<bool> keep(count);
  std::fill_n(keep.data(), count, false);
  int64_t largest_group = 0;
  for (int64_t g = 0; g < groups.size(); ++g) {
    largest_group = std::max(largest_group, groups.bounds[g + 1] - groups.bounds[g]);
  }
  const auto select_groups = [&](TaskQueue& tasks) {
    const Scratch<Candidate<T>> candidates(largest_group);
    for (int64_t group; tasks.next(group);) {
      const uint32_t* ranks = groups.order.data() + groups.bounds[group];
      const int64_t size = groups.bounds[group + 1] - groups.bounds[group];
      for (int64_t i = 0; i < size; ++i) {
        if (i + kLookAhead < size) prefetch(&input.boxes[scored[ranks[i + kLookAhead]].index], 0, 1);
        candidates[i] = candidate_of(input, scored[ranks[i]].index, ranks[i], iou_threshold);
      }
      with_isa([&](auto isa) { NmsKernels<isa(), T>::select(candidates.data(), size, rule, keep.data()); });
    }
  };
  // Very small classes cost less than handing them out does.
  parallel_workers(groups.size(), select_groups, count >= kFewestBoxesForThreads && count >= 4 * groups.size());

  int64_t kept = 0;
  for (int64_t rank = 0; rank < count; ++rank) {
    scored[kept] = scored[rank];
    kept += keep[rank];
  }
  return std::min(kept, max_output);
}

template int64_t select_among(Scored*, int64_t, const NmsInput<float>&, double, int64_t);
template int64_t select_among(Scored*, int64_t, const NmsInput<double>&, double, int64_t);

int64_t select_from_the_top(Scored* scored, int64_t count, int64_t max_output,
                            c10::function_ref<int64_t(Scored*, int64_t)> select) {
  if (count == 0 || max_output == 0) return 0;
  int64_t wanted = std::max<int64_t>(256, 6 * std::min(max_output, count));
  if (2 * wanted > count) return select(scored, count);

  // Any key is a valid cut, so an estimate from a sample will do.
  constexpr int64_t kSampleSize = 256;
  Scored sample[kSampleSize];
  for (uint32_t i = 0; i < kSampleSize; ++i) sample[i] = scored[(uint64_t{i * 0x9E3779B1u} * count) >> 32];
  sort_by_key(sample, kSampleSize);

  const Scratch<Scored> best(count);
  while (2 * wanted <= count) {
    const uint32_t cut = sample[wanted * kSampleSize / count].key;
    int64_t size = 0;
    for (int64_t i = 0; i < count; ++i) {
      best[size] = scored[i];
      size += scored[i].key <= cut;
    }
    const int64_t kept = select(best.data(), size);
    if (kept == max_output || size == count) {
      std::copy_n(best.data(), kept, scored);
      return kept;
    }
    // Aims past the size at which this rate of survival would be enough.
    const double shortfall = static_cast<double>(max_output) / kept;
    wanted = static_cast<int64_t>(std::min<double>(count, std::max(wanted, size) * std::max(2.0, 1.5 * shortfall)));
  }
  return select(scored, count);
}

template <typename T>
at::Tensor kept_indices(const NmsInput<T>& input, const at::Tensor& scores, double iou_threshold,
                        std::optional<int64_t> max_output) {
  const int64_t count = scores.numel(), limit = output_limit(max_output, count);
  const Scratch<Scored> scored(count);
  const at::Tensor values = in_compute_type(scores);
  with_compute_type(values.scalar_type(),
                    [&](auto zero) { key_scores(values.const_data_ptr<decltype(zero)>(), count, scored.data()); });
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

}  // namespace mylib::cpu
