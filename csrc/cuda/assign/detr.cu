// A warp takes one query. For the matching cost its lanes take the image's objects, and for a loss the classes.
//
// Before the losses, a small kernel turns each object's query into each query's object, so no dense target exists.
// Every query then writes its own terms or gradients, which needs no floating-point atomics.
#include "cuda/assign/detr.h"
#include "cuda/base/numeric.cuh"
#include "cuda/base/warp_tasks.cuh"

namespace mylib::cuda {
namespace {

constexpr unsigned long long kNoObject = ~0ull;

__device__ Stride<int64_t> lanes_over(int64_t count) {
  return {lane_index(), count, kWarpSize};
}

template <typename T>
struct Softmax {
  T highest, total;

  __device__ T probability(T logit) const { return exp_of(logit - highest) / total; }
};

// The whole warp must call it.
template <typename Stored, typename T = Acc<Stored>>
__device__ Softmax<T> softmax_of(const Stored* logits, int64_t classes) {
  T highest = -INFINITY, total = 0;
  for (int64_t i : lanes_over(classes)) highest = greater(highest, widen(logits[i]));
  highest = warp_reduce(highest, [](T a, T b) { return greater(a, b); });
  for (int64_t i : lanes_over(classes)) total += exp_of(widen(logits[i]) - highest);
  return {highest, warp_reduce(total, Sum{})};
}

template <typename Stored, typename T = Acc<Stored>>
__global__ void fill_costs(DetrCosts<T> problem) {
  const DetrBatch<T>& batch = problem.batch;
  for (int64_t query : warp_stride(batch.all_queries())) {
    const int64_t image = batch.image_of(query), count = problem.counts ? problem.counts[image] : batch.objects;
    assert(count >= 0 && count <= batch.objects && "detr_matching_cost: a count is out of range");
    const Stored* logits = static_cast<const Stored*>(batch.logits) + query * batch.classes;
    const Softmax<T> softmax = problem.options.softmax ? softmax_of(logits, batch.classes) : Softmax<T>{};
    for (int64_t i : lanes_over(batch.objects)) {
      T cost = 0;
      if (i < count) {
        const int64_t object = image * batch.objects + i, label = batch.labels[object];
        assert(label >= 0 && label < batch.classes && "detr_matching_cost: a label is out of range");
        const T logit = widen(logits[label]);
        const T of_class =
            problem.options.softmax ? -softmax.probability(logit) : focal_cost_of(logit, problem.options);
        cost = matching_cost_of(of_class, batch.boxes + 4 * query, batch.truth + 4 * object, problem.options);
      }
      problem.costs[query * batch.objects + i] = cost;
    }
  }
}

template <typename T>
__global__ void find_owners(DetrLosses<T> problem) {
  const DetrBatch<T>& batch = problem.batch;
  for (int64_t pair : grid_stride(batch.layers * batch.images * batch.objects)) {
    const int64_t query = problem.matches[pair], object = pair % (batch.images * batch.objects);
    if (query == -1) continue;
    assert(query >= 0 && query < batch.queries && "detr_losses: a match is out of range");
    assert(batch.labels[object] >= 0 && batch.labels[object] < batch.classes && "detr_losses: a label is out of range");
    atomicMin(&problem.owners[pair / batch.objects * batch.queries + query], static_cast<unsigned long long>(object));
  }
}

// Calls `use(class, value)` for this lane's share of a query's classes. The values add up to the query's class loss
// or, with `kSlope`, are its derivatives. The whole warp must call it.
template <bool kSlope, typename Stored, typename T, typename Use>
__device__ void for_class_losses(const DetrLosses<T>& problem, int64_t query, Use use) {
  const DetrBatch<T>& batch = problem.batch;
  const DetrLossOptions& options = problem.options;
  const Stored* logits = static_cast<const Stored*>(batch.logits) + query * batch.classes;
  const unsigned long long object = problem.owners[query];
  if (options.kind == ClassLoss::kCrossEntropy) {
    const int64_t background = batch.classes - 1, label = object == kNoObject ? background : batch.labels[object];
    const T weight = label == background ? T(options.background_weight) : T(1);
    const Softmax<T> softmax = softmax_of(logits, batch.classes);
    if constexpr (kSlope) {
      for (int64_t i : lanes_over(batch.classes))
        use(i, weight * (softmax.probability(widen(logits[i])) - T(i == label)));
    } else if (lane_index() == 0) {
      use(label, weight * (softmax.highest - widen(logits[label]) + log_of(softmax.total)));
    }
    return;
  }
  const int64_t label = object == kNoObject ? -1 : batch.labels[object];
  for (int64_t i : lanes_over(batch.classes)) {
    const T logit = widen(logits[i]);
    use(i, i == label ? present_class_loss<kSlope>(logit, batch.boxes + 4 * query, batch.truth + 4 * object, options)
                      : T(options.negative_weight) * absent_class_loss<kSlope>(logit, options));
  }
}

template <typename Stored, typename T = Acc<Stored>>
__global__ void fill_terms(DetrLosses<T> problem) {
  const DetrBatch<T>& batch = problem.batch;
  const int64_t in_layer = batch.images * batch.queries;
  for (int64_t query : warp_stride(batch.all_queries())) {
    T sum = 0;
    for_class_losses<false, Stored>(problem, query, [&](int64_t, T loss) { sum += loss; });
    sum = warp_reduce(sum, Sum{});
    if (lane_index() != 0) continue;
    const unsigned long long object = problem.owners[query];
    const T* box = batch.boxes + 4 * query;
    T* terms = problem.terms + query / in_layer * kDetrTerms * in_layer + query % in_layer;
    terms[kClassTerm * in_layer] = sum;
    terms[kL1Term * in_layer] = object == kNoObject ? T(0) : l1_loss_of(box, batch.truth + 4 * object);
    terms[kGiouTerm * in_layer] =
        object == kNoObject ? T(0) : giou_loss_of(box, batch.truth + 4 * object, problem.options.eps);
  }
}

template <typename Stored, typename T = Acc<Stored>>
__global__ void fill_gradients(DetrLosses<T> problem) {
  const DetrBatch<T>& batch = problem.batch;
  for (int64_t query : warp_stride(batch.all_queries())) {
    const T* upstream = problem.upstream + query / (batch.images * batch.queries) * kDetrTerms;
    if (problem.logit_gradient) {
      Stored* gradient = static_cast<Stored*>(problem.logit_gradient) + query * batch.classes;
      const T scale = upstream[kClassTerm];
      for_class_losses<true, Stored>(problem, query,
                                     [&](int64_t i, T slope) { gradient[i] = narrow<Stored>(scale * slope); });
    }
    if (!problem.box_gradient || lane_index() >= 4) continue;
    const unsigned long long object = problem.owners[query];
    problem.box_gradient[4 * query + lane_index()] =
        object == kNoObject ? T(0)
                            : box_gradient_of(batch.boxes + 4 * query, batch.truth + 4 * object, lane_index(), upstream,
                                              problem.options.eps);
  }
}

// Calls `body(Stored{})` with the type of logits that are computed in T.
template <typename T, typename Body>
void with_logit_type(Dtype dtype, Body body) {
  dispatch_floating(dtype, [&](auto stored) {
    if constexpr (std::is_same_v<Acc<decltype(stored)>, T>) body(stored);
  });
}

}  // namespace

template <typename T>
void launch_detr_costs(Stream stream, const DetrCosts<T>& problem) {
  with_logit_type<T>(problem.logit_type, [&](auto stored) {
    launch(fill_costs<decltype(stored), T>, stream, grid_for_warps(stream, problem.batch.all_queries()), problem);
  });
}

template <typename T>
void launch_detr_losses(Stream stream, const DetrLosses<T>& problem) {
  const DetrBatch<T>& batch = problem.batch;
  launch(find_owners<T>, stream, grid_for_threads(stream, batch.layers * batch.images * batch.objects), problem);
  with_logit_type<T>(problem.logit_type, [&](auto stored) {
    using Stored = decltype(stored);
    launch(problem.upstream ? fill_gradients<Stored, T> : fill_terms<Stored, T>, stream,
           grid_for_warps(stream, batch.all_queries()), problem);
  });
}

template void launch_detr_costs(Stream, const DetrCosts<float>&);
template void launch_detr_costs(Stream, const DetrCosts<double>&);
template void launch_detr_losses(Stream, const DetrLosses<float>&);
template void launch_detr_losses(Stream, const DetrLosses<double>&);

}  // namespace mylib::cuda
