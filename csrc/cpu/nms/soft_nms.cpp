#include "cpu/nms/simd/soft_nms.h"

#include <torch/library.h>

#include <algorithm>
#include <vector>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/nms/engine.h"
#include "ops/nms/arguments.h"
#include "ops/nms/checks.h"

namespace mylib::cpu {
namespace {

// The picks of one class that have not been merged yet.
struct Run {
  const Contender *next, *end;
};

// Classes do not affect each other, so taking the best next pick of any gives the order of one joint run.
std::vector<Contender> merge(std::vector<Run> runs, int64_t max_output) {
  const auto is_worse = [](const Run& a, const Run& b) { return b.next->beats(*a.next); };
  std::make_heap(runs.begin(), runs.end(), is_worse);
  std::vector<Contender> merged;
  while (!runs.empty() && static_cast<int64_t>(merged.size()) < max_output) {
    std::pop_heap(runs.begin(), runs.end(), is_worse);
    merged.push_back(*runs.back().next++);
    if (runs.back().next == runs.back().end) {
      runs.pop_back();
    } else {
      std::push_heap(runs.begin(), runs.end(), is_worse);
    }
  }
  return merged;
}

template <typename T>
std::vector<Contender> pick(const Box<T>* boxes, const double* scores, const int64_t* labels, int64_t count,
                            const SoftDecay<T>& decay, int64_t max_output) {
  if (max_output == 0) return {};
  const Scratch<Scored> running(count);
  int64_t size = 0;
  for (int64_t i = 0; i < count; ++i) {
    running[size].index = static_cast<uint32_t>(i);
    size += decay.survives(scores[i]);
  }
  const Groups groups = group_by_label(running.data(), size, labels);
  const Scratch<IndexedBox<T>> grouped(size);
  const Scratch<Contender> picks(size);
  std::vector<Run> runs(groups.size());
  const auto pick_in_group = [&](int64_t group) {
    const int64_t begin = groups.bounds[group], end = groups.bounds[group + 1];
    for (int64_t i = begin; i < end; ++i) {
      const uint32_t index = running[groups.order[i]].index;
      grouped[i] = {is_proper(boxes[index]) ? boxes[index] : Box<T>{}, index};
    }
    const int64_t taken = with_isa([&](auto isa) {
      return SoftNmsKernels<isa(), T>::select(&grouped[begin], end - begin, scores, decay, max_output, &picks[begin]);
    });
    runs[group] = {&picks[begin], &picks[begin] + taken};
  };
  parallel_tasks(groups.size(), pick_in_group, size >= 256);
  return merge(std::move(runs), max_output);
}

std::tuple<at::Tensor, at::Tensor> soft_nms(const at::Tensor& boxes, const at::Tensor& scores, double iou_threshold,
                                            double sigma, double score_threshold, std::string_view method,
                                            const std::optional<at::Tensor>& idxs, std::optional<int64_t> max_output) {
  checks::check_soft_nms(boxes, scores, sigma, method, idxs, max_output);
  const at::Tensor rows = in_compute_type(boxes), values = scores.to(at::kDouble).contiguous();
  const at::Tensor labels = class_labels(idxs);
  const std::vector<Contender> picks = with_compute_type(rows.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    const SoftDecay<T> decay(method == "gaussian", iou_threshold, sigma,
                             score_threshold_as(scores.scalar_type(), score_threshold));
    return pick(static_cast<const Box<T>*>(rows.const_data_ptr()), values.const_data_ptr<double>(),
                labels_or_null(labels), values.numel(), decay, output_limit(max_output, values.numel()));
  });
  const auto taken = static_cast<int64_t>(picks.size());
  const at::Tensor indices = empty_output({taken}, at::kLong), lowered = empty_output({taken}, at::kDouble);
  std::transform(picks.begin(), picks.end(), indices.mutable_data_ptr<int64_t>(), [](auto& p) { return p.index; });
  std::transform(picks.begin(), picks.end(), lowered.mutable_data_ptr<double>(), [](auto& p) { return p.score; });
  return {indices, lowered.to(scores.scalar_type())};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("soft_nms", TORCH_FN(soft_nms));
}

}  // namespace mylib::cpu
