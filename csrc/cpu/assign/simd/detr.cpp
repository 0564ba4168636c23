// The matching cost has an image's objects in the lanes, and reads only the logits of their classes.
//
// A class loss of sigmoids treats a task's logits as one run of absent classes, and then overwrites the few values that
// belong to a matched query's class. So no dense target exists. A softmax takes one query's classes at a time.
#include "cpu/assign/simd/detr.h"

#include <algorithm>
#include <numeric>

#include "cpu/base/scratch.h"
#include "cpu/base/simd/lanes.h"
#include "cpu/base/simd/logistic.h"

namespace mylib::cpu {
namespace {

template <typename T>
C10_NOINLINE void read_logits(const void* logits, c10::ScalarType type, int64_t first, int64_t count, T* values) {
  with_stored_type<T>(
      type, [&](auto stored) { convert_row<T>(values, static_cast<const decltype(stored)*>(logits) + first, count); });
}

template <typename T>
T sum_of_lanes(const Lanes<T>& lanes) {
  T values[kLaneCount<T>];
  store_lanes(values, lanes);
  return std::accumulate(values, values + kLaneCount<T>, T(0));
}

template <typename T>
struct Softmax {
  T highest, total;
};

// Turns each logit into exp(logit - highest). The row has room for a last whole vector.
template <typename T>
MYLIB_FLATTEN C10_NOINLINE Softmax<T> exponentiate(T* row, int64_t classes) {
  std::fill(row + classes, row + round_up(classes, kLaneCount<T>), -INFINITY);
  Lanes<T> highs = load_lanes(row), totals(0);
  for (int64_t i = kLaneCount<T>; i < classes; i += kLaneCount<T>) highs = greater(highs, load_lanes(row + i));
  T of_lane[kLaneCount<T>];
  store_lanes(of_lane, highs);
  const T highest = *std::max_element(of_lane, of_lane + kLaneCount<T>);
  for (int64_t i = 0; i < classes; i += kLaneCount<T>) {
    const Lanes<T> odds = Logistic<Lanes<T>>::exp_of_minus(Lanes<T>(highest) - load_lanes(row + i));
    store_lanes(row + i, odds);
    totals = totals + odds;
  }
  return {highest, sum_of_lanes<T>(totals)};
}

// Turns the class terms of a query's objects into their costs. The true boxes are four rows of `stride`.
template <typename T>
MYLIB_FLATTEN void finish_costs(const DetrCostOptions options, const T* own_box, const T* truth, int64_t stride,
                                T* values) {
  using V = Lanes<T>;
  const V box[4] = {V(own_box[0]), V(own_box[1]), V(own_box[2]), V(own_box[3])};
  for (int64_t i = 0; i < stride; i += kLaneCount<T>) {
    V objects[4];
    for (int column = 0; column < 4; ++column) objects[column] = load_lanes(truth + column * stride + i);
    const V given = load_lanes(values + i);
    store_lanes(values + i,
                matching_cost_of(options.softmax ? given : focal_cost_of(given, options), box, objects, options));
  }
}

template <bool kSlope, typename T>
MYLIB_FLATTEN void as_absent_classes(const DetrLossOptions options, T scale, T* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kLaneCount<T>) {
    store_lanes(values + i, Lanes<T>(scale) * absent_class_loss<kSlope>(load_lanes(values + i), options));
  }
}

// Writes the loss of each logit or, with `kSlope`, its derivative, times `scale`.
template <bool kSlope, typename T>
void sigmoid_losses(const DetrClassLoss<T>& problem, int64_t begin, int64_t end, T scale, T* values) {
  const DetrBatch<T>& batch = problem.batch;
  const int64_t count = (end - begin) * batch.classes;
  read_logits(batch.logits, problem.logit_type, begin * batch.classes, count, values);
  std::fill_n(values + count, kLaneCount<T>, T(0));
  as_absent_classes<kSlope>(problem.options, scale * T(problem.options.negative_weight), values, count);
  for (int64_t query = begin; query < end; ++query) {
    const int64_t object = problem.owners[query];
    if (object < 0) continue;
    T& value = values[(query - begin) * batch.classes + batch.labels[object]];
    read_logits(batch.logits, problem.logit_type, query * batch.classes + batch.labels[object], 1, &value);
    value =
        scale * present_class_loss<kSlope>(value, batch.boxes + 4 * query, batch.truth + 4 * object, problem.options);
  }
}

// Returns the sum of the losses, and writes their derivatives, times `scale`.
template <typename T>
double cross_entropies(const DetrClassLoss<T>& problem, int64_t begin, int64_t end, T scale, T* row) {
  const DetrBatch<T>& batch = problem.batch;
  double sum = 0;
  for (int64_t query = begin; query < end; ++query, row += batch.classes) {
    const int64_t background = batch.classes - 1, object = problem.owners[query];
    const int64_t label = object < 0 ? background : batch.labels[object];
    const T weight = label == background ? T(problem.options.background_weight) : T(1);
    read_logits(batch.logits, problem.logit_type, query * batch.classes, batch.classes, row);
    const T logit = row[label];
    const Softmax<T> softmax = exponentiate(row, batch.classes);
    sum += weight * (softmax.highest - logit + std::log(softmax.total));
    const Lanes<T> factor(scale * weight / softmax.total);
    for (int64_t i = 0; i < batch.classes; i += kLaneCount<T>) store_lanes(row + i, factor * load_lanes(row + i));
    row[label] -= scale * weight;
  }
  return sum;
}

// Short runs are summed in T, and the runs in double.
template <typename T>
double sum_of(T* values, int64_t count) {
  constexpr int64_t kRun = 32 * kLaneCount<T>;
  std::fill_n(values + count, kLaneCount<T>, T(0));
  double sum = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    Lanes<T> run(0);
    for (int64_t i = first; i < lesser(first + kRun, count); i += kLaneCount<T>) run = run + load_lanes(values + i);
    sum += sum_of_lanes<T>(run);
  }
  return sum;
}

}  // namespace

template <Isa isa, typename T>
void DetrKernels<isa, T>::fill_costs(const DetrCosts<T>& problem, int64_t begin, int64_t end) {
  const DetrBatch<T>& batch = problem.batch;
  const int64_t image = batch.image_of(begin), count = problem.counts[image], stride = round_up(count, kLaneCount<T>);
  std::fill(problem.costs + begin * batch.objects, problem.costs + end * batch.objects, T(0));
  if (count == 0) return;
  const int64_t* labels = batch.labels + image * batch.objects;
  const Scratch<T> truth(4 * stride), values(stride), row(batch.classes + kLaneCount<T>);
  for (int64_t i = 0; i < stride; ++i) {
    const T* object = batch.truth + 4 * (image * batch.objects + lesser(i, count - 1));
    for (int column = 0; column < 4; ++column) truth[column * stride + i] = object[column];
  }
  for (int64_t query = begin; query < end; ++query) {
    if (problem.options.softmax) {
      read_logits(batch.logits, problem.logit_type, query * batch.classes, batch.classes, row.data());
      const T factor = -1 / exponentiate(row.data(), batch.classes).total;
      for (int64_t i = 0; i < stride; ++i) values[i] = factor * row[labels[lesser(i, count - 1)]];
    } else {
      with_stored_type<T>(problem.logit_type, [&](auto stored) {
        const auto* logits = static_cast<const decltype(stored)*>(batch.logits) + query * batch.classes;
        for (int64_t i = 0; i < stride; ++i) values[i] = logits[labels[lesser(i, count - 1)]];
      });
    }
    finish_costs(problem.options, batch.boxes + 4 * query, truth.data(), stride, values.data());
    std::copy_n(values.data(), count, problem.costs + query * batch.objects);
  }
}

template <Isa isa, typename T>
double DetrKernels<isa, T>::class_loss(const DetrClassLoss<T>& problem, int64_t begin, int64_t end) {
  const int64_t count = (end - begin) * problem.batch.classes;
  const Scratch<T> values(count + kLaneCount<T>);
  if (problem.options.kind == ClassLoss::kCrossEntropy)
    return cross_entropies(problem, begin, end, T(1), values.data());
  sigmoid_losses<false>(problem, begin, end, T(1), values.data());
  return sum_of(values.data(), count);
}

template <Isa isa, typename T>
void DetrKernels<isa, T>::fill_class_gradient(const DetrClassLoss<T>& problem, int64_t begin, int64_t end, T upstream,
                                              void* gradient) {
  const int64_t count = (end - begin) * problem.batch.classes;
  const Scratch<T> values(count + kLaneCount<T>);
  if (problem.options.kind == ClassLoss::kCrossEntropy) {
    cross_entropies(problem, begin, end, upstream, values.data());
  } else {
    sigmoid_losses<true>(problem, begin, end, upstream, values.data());
  }
  with_stored_type<T>(problem.logit_type, [&](auto stored) {
    convert_row<T>(static_cast<decltype(stored)*>(gradient) + begin * problem.batch.classes, values.data(), count);
  });
}

template struct DetrKernels<kIsa, float>;
template struct DetrKernels<kIsa, double>;

}  // namespace mylib::cpu
