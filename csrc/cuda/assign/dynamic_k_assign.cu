// A warp takes an anchor, finds out whether it is a candidate, and sums its classes' costs as the background. A block
// then takes a true box, sums its best IoUs, and claims that many of the cheapest anchors. Last, a thread takes an
// anchor and settles on its owner. Costs are computed anew wherever they are needed, so nothing is stored for a pair.
#include "cuda/assign/dynamic_k_assign.h"

#include "cuda/assign/best_anchors.cuh"
#include "cuda/base/warp_tasks.cuh"

namespace mylib::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ AnchorPlace<T> place_of(const DynamicK<T>& p, int64_t anchor) {
  return {p.points[2 * anchor], p.points[2 * anchor + 1], p.strides[2 * anchor], p.strides[2 * anchor + 1]};
}

// An anchor that is no candidate has no IoU, and costs more than any candidate.
template <typename T>
__device__ PairCost<T> measure(const DynamicAssignment<T>& a, int64_t image, int64_t object, int64_t anchor) {
  const DynamicK<T>& p = a.problem;
  const int64_t at = image * p.anchors + anchor;
  if (a.backgrounds[at] == T(kNoCandidate)) return {0, T(INFINITY)};
  const T* box = p.boxes + 4 * at;
  return p.template measure<T>(object, place_of(p, anchor), {box[0], box[1], box[2], box[3]},
                               p.scores[at * p.classes + p.labels[object]], a.backgrounds[at]);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) survey_anchors(DynamicAssignment<T> a) {
  const DynamicK<T>& p = a.problem;
  for (int64_t at : warp_stride(p.images * p.anchors)) {
    const int64_t first = at / p.anchors * p.objects;
    bool held = false;
    for (int64_t object = first + lane_index(); object < first + p.objects; object += kWarpSize) {
      held |= p.is_valid(object) && p.regions_holding(object, place_of(p, at % p.anchors)) > 0;
    }
    T sum = 0;
    for (int64_t c = lane_index(); c < p.classes; c += kWarpSize) {
      const T score = p.scores[at * p.classes + c];
      assert((p.soft || !(score < 0 || score > 1)) && "dynamic_k_assign: scores must be probabilities for 'simota'");
      sum += p.background_term(score);
    }
    const T background = __any_sync(kFullWarp, held) ? warp_reduce(sum, Sum{}) : T(kNoCandidate);
    if (lane_index() == 0) a.backgrounds[at] = background, a.claims[at] = 0;
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) claim_anchors(DynamicAssignment<T> a) {
  const DynamicK<T>& p = a.problem;
  for (int64_t object : block_stride(p.images * p.objects)) {
    assert(p.has_known_label(object) && "dynamic_k_assign: labels must be from 0 to the last class");
    if (!p.is_valid(object)) continue;
    const int64_t image = object / p.objects;
    T sum = 0;
    for_each_best<T>(
        p.topk, p.anchors, [&](int64_t anchor) { return measure(a, image, object, anchor).iou; },
        [&](Rank<T> best) { sum += best.metric; });
    for_each_best<T>(
        p.claim_count(sum), p.anchors, [&](int64_t anchor) { return -measure(a, image, object, anchor).cost; },
        [&](Rank<T> best) {
          const int64_t at = image * p.anchors + best.anchor;
          if (threadIdx.x != 0 || best.metric == T(-INFINITY)) return;
          if (atomicAdd(a.claims + at, 1ull) == 0) a.matches[at] = object % p.objects;
        });
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) settle_anchors(DynamicAssignment<T> a) {
  const DynamicK<T>& p = a.problem;
  for (int64_t at : grid_stride(p.images * p.anchors)) {
    const int64_t image = at / p.anchors;
    const bool claimed = a.claims[at] > 0, contested = a.claims[at] > 1;
    const int64_t first = claimed && !contested ? a.matches[at] : 0, end = contested ? p.objects : first + claimed;
    int64_t owner = kBackground;
    PairCost<T> best{0, T(INFINITY)};
    for (int64_t index = first; index < end; ++index) {
      if (!p.is_valid(image * p.objects + index)) continue;
      const PairCost<T> found = measure(a, image, image * p.objects + index, at % p.anchors);
      if (found.cost < best.cost) owner = index, best = found;
    }
    a.matches[at] = owner, a.ious[at] = best.iou;
  }
}

}  // namespace

template <typename T>
void launch_dynamic_assignment(Stream stream, const DynamicAssignment<T>& assignment) {
  const DynamicK<T>& p = assignment.problem;
  launch(survey_anchors<T>, stream, grid_for_warps(stream, p.images * p.anchors), assignment);
  launch(claim_anchors<T>, stream, grid_for_blocks(stream, p.images * p.objects, kThreads), assignment);
  launch(settle_anchors<T>, stream, grid_for_threads(stream, p.images * p.anchors, kThreads), assignment);
}

template void launch_dynamic_assignment(Stream, const DynamicAssignment<float>&);
template void launch_dynamic_assignment(Stream, const DynamicAssignment<double>&);

}  // namespace mylib::cuda
