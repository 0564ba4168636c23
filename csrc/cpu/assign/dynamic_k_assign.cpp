// The assignment holds the costs of one true box at a time on each thread, and never a table of all pairs.
//
// 1. Each anchor finds out whether it is a candidate and, if so, sums its classes' costs as the background.
// 2. Each true box measures all the candidates of its image, and claims the cheapest.
// 3. Each image measures its anchors with several claims against every true box again, and gives each to the cheapest.
#include <torch/library.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "cpu/assign/simd/dynamic_k.h"
#include "cpu/base/parallel.h"
#include "cpu/base/scratch.h"
#include "cpu/base/tensors.h"
#include "ops/assign/dynamic_k_call.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kAnchorsPerTask = 512;

// Anchors of one image, copied so that a vector can load their numbers.
template <typename T>
class AnchorList {
  using Columns = AnchorColumns<T>;

 public:
  AnchorList() = default;

  AnchorList(const DynamicK<T>& p, int64_t image, std::vector<int64_t> anchors, const T* backgrounds)
      : anchors_(std::move(anchors)),
        padded_(round_up(size(), Columns::kWidestVector)),
        rows_(Columns::kRows * padded_, 1) {
    for (int64_t i = 0; i < size(); ++i) {
      const int64_t anchor = anchors_[i], at = image * p.anchors + anchor;
      const T *point = p.points + 2 * anchor, *stride = p.strides + 2 * anchor, *box = p.boxes + 4 * at;
      const T values[] = {point[0], point[1], stride[0], stride[1], box[0], box[1], box[2], box[3], backgrounds[at]};
      for (int row = 0; row < Columns::kRows; ++row) rows_[row * padded_ + i] = values[row];
    }
  }

  int64_t size() const { return anchors_.size(); }
  int64_t operator[](int64_t i) const { return anchors_[i]; }

  void measure(const DynamicK<T>& p, int64_t object, std::vector<T>& ious, std::vector<T>& costs) const {
    ious.resize(padded_), costs.resize(padded_);
    const Columns columns{size(), padded_, anchors_.data(), rows_.data()};
    with_isa([&](auto isa) { DynamicKKernels<isa(), T>::measure(p, object, columns, ious.data(), costs.data()); });
  }

 private:
  std::vector<int64_t> anchors_;
  int64_t padded_ = 0;
  std::vector<T> rows_;
};

template <typename T>
class Assigner {
  struct Claim {
    int64_t anchor;
    T iou;
  };

  // A thread's buffers.
  struct Work {
    std::vector<T> ious, costs, best;
    std::vector<int64_t> order;
  };

 public:
  Assigner(const DynamicK<T>& problem, int64_t* matches, T* ious)
      : p_(problem),
        matches_(matches),
        ious_(ious),
        backgrounds_(p_.images * p_.anchors),
        candidates_(p_.images),
        claims_(p_.images * p_.objects) {}

  void run() {
    for_each(p_.images * ceil_div(p_.anchors, kAnchorsPerTask), &Assigner::survey);
    for_each(p_.images, &Assigner::list_candidates);
    for_each(p_.images * p_.objects, &Assigner::claim);
    for_each(p_.images, &Assigner::settle);
  }

 private:
  void for_each(int64_t tasks, void (Assigner::*step)(int64_t, Work&)) {
    parallel_workers(tasks, [&](TaskQueue& queue) {
      Work work;
      for (int64_t task; queue.next(task);) (this->*step)(task, work);
    });
  }

  void survey(int64_t task, Work&) {
    const int64_t image = task % p_.images, first = task / p_.images * kAnchorsPerTask;
    with_isa([&](auto isa) {
      DynamicKKernels<isa(), T>::survey(p_, image, first, std::min(kAnchorsPerTask, p_.anchors - first),
                                        &backgrounds_[image * p_.anchors + first]);
    });
  }

  void list_candidates(int64_t image, Work&) {
    std::vector<int64_t> anchors;
    for (int64_t anchor = 0; anchor < p_.anchors; ++anchor) {
      if (backgrounds_[image * p_.anchors + anchor] != kNoCandidate) anchors.push_back(anchor);
    }
    candidates_[image] = {p_, image, std::move(anchors), backgrounds_.data()};
  }

  void claim(int64_t object, Work& work) {
    const AnchorList<T>& anchors = candidates_[object / p_.objects];
    if (!p_.is_valid(object) || !anchors.size()) return;
    anchors.measure(p_, object, work.ious, work.costs);
    work.best.resize(std::min(p_.topk, anchors.size()));
    std::partial_sort_copy(work.ious.begin(), work.ious.begin() + anchors.size(), work.best.begin(), work.best.end(),
                           std::greater());
    const int64_t count =
        std::min(p_.claim_count(std::accumulate(work.best.begin(), work.best.end(), T(0))), anchors.size());
    work.order.resize(anchors.size());
    std::iota(work.order.begin(), work.order.end(), 0);
    std::partial_sort(work.order.begin(), work.order.begin() + count, work.order.end(), [&](int64_t a, int64_t b) {
      return work.costs[a] < work.costs[b] || (work.costs[a] == work.costs[b] && a < b);
    });
    for (int64_t i = 0; i < count; ++i) claims_[object].push_back({anchors[work.order[i]], work.ious[work.order[i]]});
  }

  void settle(int64_t image, Work& work) {
    int64_t* const matches = matches_ + image * p_.anchors;
    T* const ious = ious_ + image * p_.anchors;
    std::vector<int64_t> contested;
    for (int64_t index = 0; index < p_.objects; ++index) {
      for (const Claim& claim : claims_[image * p_.objects + index]) {
        int64_t& match = matches[claim.anchor];
        if (match >= 0) contested.push_back(claim.anchor);
        match = match == kBackground ? index : kIgnored, ious[claim.anchor] = claim.iou;
      }
    }
    const AnchorList<T> anchors(p_, image, std::move(contested), backgrounds_.data());
    work.best.assign(anchors.size(), INFINITY);
    for (int64_t index = 0; anchors.size() && index < p_.objects; ++index) {
      if (!p_.is_valid(image * p_.objects + index)) continue;
      anchors.measure(p_, image * p_.objects + index, work.ious, work.costs);
      for (int64_t i = 0; i < anchors.size(); ++i) {
        if (matches[anchors[i]] != kIgnored && work.costs[i] >= work.best[i]) continue;
        work.best[i] = work.costs[i], matches[anchors[i]] = index, ious[anchors[i]] = work.ious[i];
      }
    }
  }

  const DynamicK<T>& p_;
  int64_t* const matches_;
  T* const ious_;
  const Scratch<T> backgrounds_;
  std::vector<AnchorList<T>> candidates_;
  std::vector<std::vector<Claim>> claims_;
};

template <typename T>
void check_values(const DynamicK<T>& p) {
  for (int64_t object = 0; object < p.images * p.objects; ++object) {
    TORCH_CHECK_INDEX(p.has_known_label(object), "dynamic_k_assign: labels must be from 0 to ", p.classes - 1, ", got ",
                      p.labels[object], " at [", object / p.objects, ", ", object % p.objects, "]");
  }
  if (p.soft) return;
  const auto is_outside = [](T score) { return (score < 0) | (score > 1); };
  const T* const end = p.scores + p.images * p.anchors * p.classes;
  int any = 0;
#pragma omp simd reduction(| : any)
  for (const T* score = p.scores; score < end; ++score) any |= is_outside(*score);
  TORCH_CHECK_VALUE(!any, "dynamic_k_assign: scores must be probabilities from 0 to 1 for rule 'simota', got ",
                    *std::find_if(p.scores, end, is_outside));
}

std::tuple<at::Tensor, at::Tensor> assign(DynamicKCall& call, at::ScalarType dtype) {
  const std::array<int64_t, 2> sizes{call.scores.size(0), call.scores.size(1)};
  const at::Tensor matches = empty_output(sizes, at::kLong).fill_(kBackground),
                   ious = empty_output(sizes, dtype).zero_();
  with_compute_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const DynamicK<T> problem = call.for_kernels<T>();
    check_values(problem);
    if (matches.numel()) Assigner<T>(problem, matches.mutable_data_ptr<int64_t>(), ious.mutable_data_ptr<T>()).run();
  });
  return {matches, ious};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("dynamic_k_assign", &dynamic_k_kernel<assign>);
}

}  // namespace mylib::cpu
