// The assignment visits only the pairs of a true box and an anchor inside it, and stores none of them.
//
// 1. Each true box finds its anchors through the envelopes of runs of points, measures them, and claims the best.
// 2. Each claimed anchor settles on one box: its claimant or, if it has several, the box that it overlaps most.
// 3. Each box keeps the best of its anchors, and scales their weights.
//
// Which claim came first matters only for an anchor that has no other, so threads cannot change the result.
#include <ATen/Dispatch.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/assign/simd/task_aligned.h"
#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"
#include "cpu/base/tensors.h"
#include "ops/assign/task_aligned_call.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kPointsPerRun = 16, kAnchorsPerTask = 1024;
constexpr size_t kMostWaitingPairs = 1024;

// `object` counts through the true boxes of all images, and `anchor` through the anchors of one.
template <typename T>
struct Pair {
  int64_t object, anchor;
  T overlap = 0, metric = 0;
};

// Whether the best `count` anchors could include one or another of the pairs, with equal right.
template <typename T>
bool has_tie_at(const std::vector<Pair<T>>& pairs, int64_t count) {
  std::vector<T> metrics;
  for (const Pair<T>& pair : pairs) {
    if (outranks(pair.metric, T(0))) metrics.push_back(pair.metric);
  }
  const int64_t above_zero = metrics.size();
  if (above_zero <= count) return above_zero < count && metrics.size() < pairs.size();
  std::nth_element(metrics.begin(), metrics.begin() + count, metrics.end(), outranks<T>);
  return std::count(metrics.begin(), metrics.begin() + count, metrics[count]) > 0;
}

// torch's choice among equals follows from the whole row, so it is shown the row.
template <typename T>
void keep_as_topk(std::vector<Pair<T>>& pairs, int64_t count, int64_t anchors) {
  const at::Tensor row = empty_output({anchors}, c10::CppTypeToScalarType<T>::value);
  T* const metrics = row.mutable_data_ptr<T>();
  std::fill_n(metrics, anchors, T(0));
  for (const Pair<T>& pair : pairs) metrics[pair.anchor] = pair.metric;
  const at::Tensor best = std::get<1>(row.topk(count));
  std::vector<bool> is_best(anchors);
  for (int64_t i = 0; i < count; ++i) is_best[best.const_data_ptr<int64_t>()[i]] = true;
  const auto is_dropped = [&](const Pair<T>& pair) { return !is_best[pair.anchor]; };
  pairs.erase(std::remove_if(pairs.begin(), pairs.end(), is_dropped), pairs.end());
}

// Leaves those of `pairs`, given by ascending anchor, that are among the best `count` of all anchors. An anchor that is
// not in the list has a metric of 0.
template <typename T>
void keep_best(std::vector<Pair<T>>& pairs, int64_t count, int64_t anchors, bool ties_as_topk) {
  if (count == anchors) return;
  if (ties_as_topk && has_tie_at(pairs, count)) return keep_as_topk(pairs, count, anchors);
  const int64_t listed = pairs.size();
  const auto beats_zero = [](const Pair<T>& pair) { return outranks(pair.metric, T(0)); };
  const int64_t vacancies = count - std::count_if(pairs.begin(), pairs.end(), beats_zero);
  for (int64_t anchor = 0, next = 0; anchor < anchors && anchor - next < vacancies; ++anchor) {
    if (next < listed && pairs[next].anchor == anchor) {
      ++next;
    } else {
      pairs.push_back({kBackground, anchor});
    }
  }
  std::partial_sort(pairs.begin(), pairs.begin() + count, pairs.end(), [](const Pair<T>& a, const Pair<T>& b) {
    return Rank<T>{a.metric, a.anchor}.precedes({b.metric, b.anchor});
  });
  pairs.resize(count);
  const auto is_unlisted = [](const Pair<T>& pair) { return pair.object == kBackground; };
  pairs.erase(std::remove_if(pairs.begin(), pairs.end(), is_unlisted), pairs.end());
}

template <typename T>
class Assigner {
  using Pairs = std::vector<Pair<T>>;

 public:
  Assigner(const TaskAligned<T>& problem, const TaskAlignedCall& call, int64_t* matches, T* weights)
      : p_(problem),
        scores_(call.scores),
        ties_as_topk_(call.ties_as_topk),
        matches_(matches),
        weights_(weights),
        regions_(p_.images * p_.objects),
        envelopes_(ceil_div(p_.anchors, kPointsPerRun)),
        overlaps_(p_.images * p_.anchors),
        claimed_(p_.images * p_.anchors),
        contested_(p_.images * p_.anchors) {
    for (int64_t object = 0; object < p_.images * p_.objects; ++object) regions_[object] = p_.region_of(object);
    for (int64_t anchor = 0; anchor < p_.anchors; ++anchor) {
      Box<T>& box = envelopes_[anchor / kPointsPerRun];
      if (anchor % kPointsPerRun == 0) box = {INFINITY, INFINITY, -INFINITY, -INFINITY};
      const T x = p_.points[2 * anchor], y = p_.points[2 * anchor + 1];
      box = {lesser(box.x1, x), lesser(box.y1, y), greater(box.x2, x), greater(box.y2, y)};
    }
  }

  void run() {
    for_each(p_.images * p_.objects, &Assigner::claim);
    for_each(p_.images * ceil_div(p_.anchors, kAnchorsPerTask), &Assigner::settle);
    for_each(p_.images, &Assigner::weigh);
  }

 private:
  void for_each(int64_t tasks, void (Assigner::*step)(int64_t, Pairs&)) {
    parallel_workers(tasks, [&](TaskQueue& queue) {
      Pairs pairs;
      for (int64_t task; queue.next(task); pairs.clear()) (this->*step)(task, pairs);
    });
  }

  bool is_inside(int64_t object, int64_t anchor) const { return regions_[object].contains(p_.points + 2 * anchor); }

  // The pairs all belong to `image`.
  void measure(int64_t image, Pairs& pairs) const {
    PairBatch<T> batch;
    for (int64_t first = 0, total = pairs.size(); first < total; first += batch.kCapacity) {
      const int64_t count = std::min(batch.kCapacity, total - first);
      Pair<T>* some = pairs.data() + first;
      AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, scores_.scalar_type(), "task_aligned_assign", [&] {
        const auto* scores = static_cast<const scalar_t*>(scores_.const_data_ptr());
        for (int64_t i = 0; i < count; ++i) {
          batch.scores[i] = static_cast<T>(scores[p_.score_offset(image, some[i].anchor, some[i].object)]);
        }
      });
      for (int64_t column = 0; column < p_.columns; ++column) {
        for (int64_t i = 0; i < count; ++i) {
          batch.truth[column][i] = p_.true_box(some[i].object)[column];
          batch.boxes[column][i] = p_.predicted_box(image, some[i].anchor)[column];
        }
      }
      with_isa([&](auto isa) { AlignmentKernels<isa(), T>::measure(batch, count, p_.rotated(), p_.alpha, p_.beta); });
      for (int64_t i = 0; i < count; ++i) some[i].overlap = batch.overlaps[i], some[i].metric = batch.metrics[i];
    }
  }

  void claim(int64_t object, Pairs& pairs) {
    if (!p_.is_valid(object)) return;
    const Box<T> bounds = regions_[object].bounds;
    for (int64_t first = 0; first < p_.anchors; first += kPointsPerRun) {
      const Box<T>& run = envelopes_[first / kPointsPerRun];
      if (!(run.y1 <= bounds.y2 && run.y2 >= bounds.y1 && run.x1 <= bounds.x2 && run.x2 >= bounds.x1)) continue;
      for (int64_t anchor = first; anchor < std::min(first + kPointsPerRun, p_.anchors); ++anchor) {
        if (is_inside(object, anchor)) pairs.push_back({object, anchor});
      }
    }
    const int64_t image = object / p_.objects;
    measure(image, pairs);
    keep_best(pairs, p_.topk, p_.anchors, ties_as_topk_);
    for (const Pair<T>& pair : pairs) {
      const int64_t at = image * p_.anchors + pair.anchor;
      if (!claimed_[at].exchange(true)) {
        matches_[at] = object % p_.objects;
      } else {
        contested_[at] = true;
      }
    }
  }

  // Until `weigh` scales it, an anchor's weight is its metric.
  void settle(int64_t task, Pairs& pairs) {
    const int64_t image = task % p_.images, first = task / p_.images * kAnchorsPerTask;
    const int64_t first_object = image * p_.objects, row = image * p_.anchors;
    const auto take_best = [&] {
      measure(image, pairs);
      for (const Pair<T>& pair : pairs) {
        const int64_t at = row + pair.anchor, index = pair.object - first_object;
        if (index != matches_[at] && !outranks(pair.overlap, overlaps_[at])) continue;
        matches_[at] = index, overlaps_[at] = pair.overlap, weights_[at] = pair.metric;
      }
      pairs.clear();
    };
    for (int64_t anchor = first; anchor < std::min(first + kAnchorsPerTask, p_.anchors); ++anchor) {
      int64_t& match = matches_[row + anchor];
      if (match == kBackground) continue;
      overlaps_[row + anchor] = 0;
      if (contested_[row + anchor]) {
        match = 0;  // which wins if every overlap is 0
        for (int64_t object = first_object; object < first_object + p_.objects; ++object) {
          if (is_inside(object, anchor)) pairs.push_back({object, anchor});
        }
      } else {
        pairs.push_back({first_object + match, anchor});
      }
      if (pairs.size() >= kMostWaitingPairs) take_best();
    }
    take_best();
  }

  void weigh(int64_t image, Pairs& settled) {
    const int64_t row = image * p_.anchors;
    for (int64_t at = row; at < row + p_.anchors; ++at) {
      if (matches_[at] == kBackground) continue;
      settled.push_back({matches_[at], at - row, overlaps_[at], weights_[at]});
      matches_[at] = kBackground, weights_[at] = 0;
    }
    std::stable_sort(settled.begin(), settled.end(), [](const auto& a, const auto& b) { return a.object < b.object; });
    Pairs own;
    for (auto next = settled.begin(); next != settled.end();) {
      const auto end = std::find_if(next, settled.end(), [&](const auto& pair) { return pair.object != next->object; });
      own.assign(next, end);
      next = end;
      keep_best(own, p_.final_topk, p_.anchors, ties_as_topk_);
      Alignment<T> best;
      for (const Pair<T>& pair : own) best = best_of(best, {pair.overlap, pair.metric});
      for (const Pair<T>& pair : own) {
        matches_[row + pair.anchor] = pair.object;
        weights_[row + pair.anchor] = weight_of(pair.metric, best, p_.eps);
      }
    }
  }

  const TaskAligned<T>& p_;
  const at::Tensor& scores_;
  const bool ties_as_topk_;
  int64_t* const matches_;
  T* const weights_;
  const Scratch<Region<T>> regions_;
  const Scratch<Box<T>> envelopes_;
  const Scratch<T> overlaps_;
  std::vector<std::atomic<bool>> claimed_, contested_;
};

std::tuple<at::Tensor, at::Tensor> task_aligned_assign(const at::Tensor& scores, const at::Tensor& boxes,
                                                       const at::Tensor& points, const at::Tensor& truth,
                                                       const at::Tensor& labels, const std::optional<at::Tensor>& valid,
                                                       int64_t topk, double alpha, double beta, double min_side,
                                                       std::optional<int64_t> final_topk, double eps,
                                                       std::optional<double> small_side, bool ties_as_topk) {
  TaskAlignedCall call{scores, boxes, points,   truth,      labels, valid,      topk,
                       alpha,  beta,  min_side, final_topk, eps,    small_side, ties_as_topk};
  const at::ScalarType dtype = call.check();
  const at::IntArrayRef sizes = scores.sizes().slice(0, 2);
  const at::Tensor matches = empty_output(sizes, at::kLong).fill_(kBackground);
  const at::Tensor weights = empty_output(sizes, dtype).zero_();
  with_compute_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const TaskAligned<T> problem = call.for_kernels<T>();
    for (int64_t object = 0; object < problem.images * problem.objects; ++object) {
      TORCH_CHECK_INDEX(problem.has_known_label(object), "task_aligned_assign: labels must be from 0 to ",
                        problem.classes - 1, ", got ", problem.labels[object], " at [", object / problem.objects, ", ",
                        object % problem.objects, "]");
    }
    if (matches.numel() == 0) return;
    Assigner<T>(problem, call, matches.mutable_data_ptr<int64_t>(), weights.mutable_data_ptr<T>()).run();
  });
  return {matches, weights};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("task_aligned_assign", TORCH_FN(task_aligned_assign));
}

}  // namespace mylib::cpu
