#include "cpu/assign/simd/dynamic_k.h"

#include <algorithm>

#include "cpu/base/simd/lanes.h"
#include "cpu/base/simd/logistic.h"

namespace mylib::cpu {
namespace {

template <typename T>
T background_cost(const DynamicK<T>& p, const T* scores) {
  Vec<T> sums(0);
  for (int64_t c = 0; c < p.classes; c += kLanes<T>) {
    const int64_t count = std::min(p.classes - c, kLanes<T>);
    sums = sums + Vec<T>::set(Vec<T>(0), p.background_term(load_as<T>(scores + c, count)), count);
  }
  return at::vec::vec_reduce_all<T>([](auto a, auto b) { return a + b; }, sums);
}

}  // namespace

template <Isa isa, typename T>
void DynamicKKernels<isa, T>::survey(const DynamicK<T>& p, int64_t image, int64_t first, int64_t count,
                                     T* backgrounds) {
  for (int64_t i = 0; i < count; i += kLaneCount<T>) {
    const auto column = [&](const T* pairs) { return gather_lanes(pairs + 2 * (first + i), 2, count - i); };
    const AnchorPlace<Lanes<T>> place{column(p.points), column(p.points + 1), column(p.strides), column(p.strides + 1)};
    Lanes<T> regions(0);
    for (int64_t object = image * p.objects; object < (image + 1) * p.objects; ++object) {
      if (p.is_valid(object)) regions = regions + p.regions_holding(object, place);
    }
    scatter_lanes(backgrounds + i, 1, count - i, regions);
  }
  const T* scores = p.scores + (image * p.anchors + first) * p.classes;
  for (int64_t i = 0; i < count; ++i) {
    backgrounds[i] = backgrounds[i] > 0 ? background_cost(p, scores + i * p.classes) : T(kNoCandidate);
  }
}

template <Isa isa, typename T>
void DynamicKKernels<isa, T>::measure(const DynamicK<T>& p, int64_t object, const AnchorColumns<T>& anchors, T* ious,
                                      T* costs) {
  using Columns = AnchorColumns<T>;
  const T* scores = p.scores + object / p.objects * p.anchors * p.classes + p.labels[object];
  for (int64_t i = 0; i < anchors.count; ++i) costs[i] = scores[anchors.anchors[i] * p.classes];
  std::fill(costs + anchors.count, costs + anchors.padded, T(0));
  for (int64_t i = 0; i < anchors.count; i += kLanes<T>) {
    const auto row = [&](int index) { return Vec<T>::loadu(anchors.rows + index * anchors.padded + i); };
    const PairCost<Vec<T>> pairs = p.template measure<Vec<T>>(
        object, {row(Columns::kX), row(Columns::kY), row(Columns::kStrideX), row(Columns::kStrideY)},
        {row(Columns::kX1), row(Columns::kY1), row(Columns::kX2), row(Columns::kY2)}, Vec<T>::loadu(costs + i),
        row(Columns::kBackgroundCost));
    pairs.iou.store(ious + i);
    pairs.cost.store(costs + i);
  }
}

template struct DynamicKKernels<kIsa, float>;
template struct DynamicKKernels<kIsa, double>;

}  // namespace mylib::cpu
