// A block takes a true box and claims its best anchors. A thread then takes an anchor and settles on its owner. Last, a
// block takes a true box again, keeps the best of the anchors that it owns, and weighs them. Metrics are computed anew
// wherever they are needed, so nothing is stored for a pair.
#include "cuda/assign/task_aligned_assign.h"

#include "cuda/assign/best_anchors.cuh"
#include "cuda/base/launch.cuh"
#include "cuda/base/numeric.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ T score_of(const Assignment<T>& a, int64_t offset) {
  if (a.score_dtype == Dtype::Float16) return widen(static_cast<const Half*>(a.scores)[offset]);
  if (a.score_dtype == Dtype::BFloat16) return widen(static_cast<const BFloat16*>(a.scores)[offset]);
  if (a.score_dtype == Dtype::Float32) return static_cast<const float*>(a.scores)[offset];
  return static_cast<T>(static_cast<const double*>(a.scores)[offset]);
}

template <typename T>
__device__ bool is_inside(const Assignment<T>& a, int64_t object, int64_t anchor) {
  return a.regions[object].contains(a.problem.points + 2 * anchor);
}

template <typename T>
__device__ Alignment<T> measure(const Assignment<T>& a, int64_t image, int64_t object, int64_t anchor) {
  const TaskAligned<T>& p = a.problem;
  if (!is_inside(a, object, anchor)) return {};
  const T overlap = alignment_overlap(p.true_box(object), p.predicted_box(image, anchor), p.rotated());
  return {overlap, alignment_metric(score_of(a, p.score_offset(image, anchor, object)), overlap, p.alpha, p.beta)};
}

// The rank of the last of the best `count` anchors. The whole block must call it.
template <typename T, typename MetricOf>
__device__ Rank<T> last_of_best(int64_t count, int64_t anchors, MetricOf metric_of) {
  Rank<T> last{T(-INFINITY), anchors};
  if (count < anchors) for_each_best<T>(count, anchors, metric_of, [&](Rank<T> best) { last = best; });
  return last;
}

template <typename T>
__global__ void find_regions(Assignment<T> a) {
  for (int64_t object : grid_stride(a.problem.images * a.problem.objects)) {
    assert(a.problem.has_known_label(object) && "task_aligned_assign: labels must be from 0 to the last class");
    a.regions[object] = a.problem.region_of(object);
  }
}

template <typename T>
__global__ void claim_anchors(Assignment<T> a) {
  const TaskAligned<T>& p = a.problem;
  for (int64_t object : block_stride(p.images * p.objects)) {
    if (!p.is_valid(object)) continue;
    const int64_t image = object / p.objects;
    const auto metric_of = [&](int64_t anchor) { return measure(a, image, object, anchor).metric; };
    const Rank<T> last = last_of_best<T>(p.topk, p.anchors, metric_of);
    for (int64_t anchor = threadIdx.x; anchor < p.anchors; anchor += kThreads) {
      if (!is_inside(a, object, anchor) || last.precedes({metric_of(anchor), anchor})) continue;
      const int64_t at = image * p.anchors + anchor;
      if (atomicAdd(a.claims + at, 1ull) == 0) a.owners[at] = object % p.objects;
    }
  }
}

template <typename T>
__global__ void settle_anchors(Assignment<T> a) {
  const TaskAligned<T>& p = a.problem;
  for (int64_t at : grid_stride(p.images * p.anchors)) {
    const int64_t image = at / p.anchors, anchor = at % p.anchors;
    const bool claimed = a.claims[at] > 0, contested = a.claims[at] > 1;
    const int64_t first = claimed && !contested ? a.owners[at] : 0, end = contested ? p.objects : first + claimed;
    int64_t owner = kBackground;
    Alignment<T> best;
    for (int64_t index = first; index < end; ++index) {
      const Alignment<T> found = measure(a, image, image * p.objects + index, anchor);
      if (index == first || outranks(found.overlap, best.overlap)) owner = index, best = found;
    }
    a.owners[at] = owner, a.overlaps[at] = best.overlap, a.metrics[at] = best.metric;
  }
}

template <typename T>
__global__ void weigh_anchors(Assignment<T> a) {
  const TaskAligned<T>& p = a.problem;
  for (int64_t object : block_stride(p.images * p.objects)) {
    const int64_t index = object % p.objects, row = object / p.objects * p.anchors;
    const auto is_own = [&](int64_t anchor) { return a.owners[row + anchor] == index; };
    const auto metric_of = [&](int64_t anchor) { return is_own(anchor) ? a.metrics[row + anchor] : T(0); };
    const Rank<T> last = last_of_best<T>(p.final_topk, p.anchors, metric_of);
    const auto is_kept = [&](int64_t anchor) { return is_own(anchor) && !last.precedes({metric_of(anchor), anchor}); };
    Alignment<T> best;
    for (int64_t anchor = threadIdx.x; anchor < p.anchors; anchor += kThreads) {
      if (is_kept(anchor)) best = best_of(best, {a.overlaps[row + anchor], a.metrics[row + anchor]});
    }
    best = block_reduce(best, [](Alignment<T> one, Alignment<T> other) { return best_of(one, other); });
    for (int64_t anchor = threadIdx.x; anchor < p.anchors; anchor += kThreads) {
      if (!is_kept(anchor)) continue;
      a.matches[row + anchor] = index;
      a.weights[row + anchor] = weight_of(a.metrics[row + anchor], best, p.eps);
    }
  }
}

}  // namespace

template <typename T>
void launch_assignment(Stream stream, const Assignment<T>& assignment) {
  const TaskAligned<T>& p = assignment.problem;
  const Grid block_per_object = grid_for_blocks(stream, p.images * p.objects, kThreads);
  launch(find_regions<T>, stream, grid_for_threads(stream, p.images * p.objects), assignment);
  launch(claim_anchors<T>, stream, block_per_object, assignment);
  launch(settle_anchors<T>, stream, grid_for_threads(stream, p.images * p.anchors), assignment);
  launch(weigh_anchors<T>, stream, block_per_object, assignment);
}

template void launch_assignment(Stream, const Assignment<float>&);
template void launch_assignment(Stream, const Assignment<double>&);

}  // namespace mylib::cuda
