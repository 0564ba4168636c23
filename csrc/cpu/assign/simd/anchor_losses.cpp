// The class loss reads every logit once, along whichever dimension is adjacent in memory, and makes each target in a
// register by comparing the class with the anchor's label.
//
// The box and distribution losses concern the few positive anchors only. A task lists its own, and copies their numbers
// side by side so that each lane of a vector has one anchor or, for distributions, one side of an anchor's box.
#include "cpu/assign/simd/anchor_losses.h"

#include <algorithm>

#include "cpu/base/scratch.h"
#include "cpu/base/simd/lanes.h"
#include "cpu/base/simd/logistic.h"

namespace mylib::cpu {
namespace {

// The weighted loss of some logits or, in the backward, its slope.
template <bool kBackward, typename V>
C10_ALWAYS_INLINE V class_term(V logits, V classes, V class_weights, V labels, V weights) {
  const V targets = select(classes == labels, weights, V(0));
  return class_weights * (kBackward ? logit_entropy_slope(logits, targets) : logit_entropy(logits, targets));
}

template <bool kBackward, typename T, typename Stored>
void along_anchors(const AnchorLossProblem<T>& p, int64_t offset, int64_t begin, int64_t count) {
  using V = Vec<T>;
  alignas(64) T labels[kAnchorsPerLossTask] = {}, weights[kAnchorsPerLossTask] = {};
  alignas(64) T values[kAnchorsPerLossTask] = {};  // the sums so far, or the upstream gradient
  for (int64_t i = 0; i < count; ++i) labels[i] = p.targets.label_of(begin + i);
  std::copy_n(p.targets.weights + begin, count, weights);
  if constexpr (kBackward) std::copy_n(p.upstream + begin, count, values);
  for (int64_t c = 0; c < p.length; ++c, offset += p.strides[2]) {
    const Stored* logits = static_cast<const Stored*>(p.predictions) + offset;
    const V classes(static_cast<T>(c)), class_weights(p.targets.class_weights ? p.targets.class_weights[c] : T(1));
    for (int64_t i = 0; i < count; i += kLanes<T>) {
      const V term = class_term<kBackward>(load_as<T>(logits + i, count - i), classes, class_weights,
                                           V::loadu(labels + i), V::loadu(weights + i));
      if constexpr (kBackward) {
        store_as(static_cast<Stored*>(p.gradient) + offset + i, term * V::loadu(values + i), count - i);
      } else {
        (V::loadu(values + i) + term).store(values + i);
      }
    }
  }
  if constexpr (!kBackward) std::copy_n(values, count, p.losses + begin);
}

template <bool kBackward, typename T, typename Stored>
void along_classes(const AnchorLossProblem<T>& p, int64_t offset, int64_t begin, int64_t count) {
  using V = Vec<T>;
  const V lanes = V::arange(T(0), T(1)), end(static_cast<T>(p.length));
  for (int64_t at = begin; at < begin + count; ++at, offset += p.strides[1]) {
    const Stored* logits = static_cast<const Stored*>(p.predictions) + offset;
    const V labels(static_cast<T>(p.targets.label_of(at))), weights(p.targets.weights[at]);
    V sums(0);
    for (int64_t c = 0; c < p.length; c += kLanes<T>) {
      const int64_t left = p.length - c;
      const V classes = lanes + V(static_cast<T>(c));
      const V class_weights = p.targets.class_weights ? load_as<T>(p.targets.class_weights + c, left) : V(1);
      const V term = class_term<kBackward>(load_as<T>(logits + c, left), classes, class_weights, labels, weights);
      if constexpr (kBackward) {
        store_as(static_cast<Stored*>(p.gradient) + offset + c, term * V(p.upstream[at]), left);
      } else {
        sums = sums + (term & (classes < end));
      }
    }
    if constexpr (!kBackward) p.losses[at] = at::vec::vec_reduce_all<T>([](auto a, auto b) { return a + b; }, sums);
  }
}

// The positive anchors of a task.
template <typename T>
class Positives {
 public:
  Positives(const AnchorLossProblem<T>& problem, int64_t image, int64_t first, int64_t count)
      : p_(problem), image_(image) {
    for (int64_t anchor = first; anchor < first + count; ++anchor) {
      anchors_[size_] = anchor;
      size_ += p_.targets.is_positive(image * p_.targets.anchors + anchor);
    }
  }

  int64_t size() const { return size_; }

  // Lanes past the end repeat the last one.
  int64_t at(int64_t i) const { return image_ * p_.targets.anchors + anchor(i); }
  int64_t offset(int64_t i) const { return image_ * p_.strides[0] + anchor(i) * p_.strides[1]; }
  T scale(int64_t i) const { return p_.targets.weights[at(i)] * (p_.upstream ? p_.upstream[at(i)] : T(1)); }

  // Copy `count` predictions that are `step` apart to or from one lane of as many vectors.
  C10_NOINLINE void read(int64_t offset, int64_t step, int64_t count, T* lane) const {
    with_stored_type<T>(p_.dtype, [&](auto stored) {
      const auto* source = static_cast<const decltype(stored)*>(p_.predictions) + offset;
      for (int64_t i = 0; i < count; ++i) lane[i * kLaneCount<T>] = static_cast<T>(source[i * step]);
    });
  }

  C10_NOINLINE void write(int64_t offset, int64_t step, int64_t count, const T* lane, T scale) const {
    with_stored_type<T>(p_.dtype, [&](auto stored) {
      auto* target = static_cast<decltype(stored)*>(p_.gradient) + offset;
      for (int64_t i = 0; i < count; ++i) target[i * step] = scale * lane[i * kLaneCount<T>];
    });
  }

 private:
  int64_t anchor(int64_t i) const { return anchors_[std::min(i, size_ - 1)]; }

  const AnchorLossProblem<T>& p_;
  const int64_t image_;
  int64_t anchors_[kAnchorsPerLossTask], size_ = 0;
};

template <int kColumns, typename T>
MYLIB_FLATTEN void box_losses(const AnchorLossProblem<T>& p, const Positives<T>& positives) {
  constexpr int64_t L = kLaneCount<T>;
  const AnchorBoxLoss<kColumns> loss(p.targets.variance_floor);
  for (int64_t first = 0; first < positives.size(); first += L) {
    T values[kColumns * L], true_values[kColumns * L];
#pragma GCC unroll 1
    for (int64_t lane = 0; lane < L; ++lane) {
      positives.read(positives.offset(first + lane), p.strides[2], kColumns, values + lane);
      for (int c = 0; c < kColumns; ++c)
        true_values[c * L + lane] = p.targets.true_column(positives.at(first + lane), c);
    }
    Lanes<T> box[kColumns], truth[kColumns];
    for (int c = 0; c < kColumns; ++c) box[c] = load_lanes(values + c * L), truth[c] = load_lanes(true_values + c * L);
    if (p.losses) {
      store_lanes(values, loss.value(box, truth));
    } else {
#pragma GCC unroll 1
      for (int c = 0; c < kColumns; ++c) store_lanes(values + c * L, loss.slope(box, truth, c));
    }
    for (int64_t i = first; i < std::min(first + L, positives.size()); ++i) {
      if (p.losses) p.losses[positives.at(i)] = positives.scale(i) * values[i - first];
      if (p.gradient)
        positives.write(positives.offset(i), p.strides[2], kColumns, values + (i - first), positives.scale(i));
    }
  }
}

}  // namespace

template <Isa isa, typename T>
void AnchorLossKernels<isa, T>::classes(const AnchorLossProblem<T>& p, int64_t image, int64_t first, int64_t count) {
  with_stored_type<T>(p.dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const auto by_anchors = p.gradient ? along_anchors<true, T, Stored> : along_anchors<false, T, Stored>;
    const auto by_classes = p.gradient ? along_classes<true, T, Stored> : along_classes<false, T, Stored>;
    const int64_t offset = image * p.strides[0] + first * p.strides[1];
    (p.strides[1] == 1 ? by_anchors : by_classes)(p, offset, image * p.targets.anchors + first, count);
  });
}

template <Isa isa, typename T>
void AnchorLossKernels<isa, T>::boxes(const AnchorLossProblem<T>& p, int64_t image, int64_t first, int64_t count) {
  const Positives<T> positives(p, image, first, count);
  p.length == 5 ? box_losses<5>(p, positives) : box_losses<4>(p, positives);
}

template <Isa isa, typename T>
void AnchorLossKernels<isa, T>::distributions(const AnchorLossProblem<T>& p, int64_t image, int64_t first,
                                              int64_t count) {
  constexpr int64_t L = kLaneCount<T>;
  const Positives<T> positives(p, image, first, count);
  const int bins = static_cast<int>(p.length);
  const int64_t sides = positives.size() * kSides;
  const Scratch<T> values(sides ? bins * L : 0);
  const auto logit_of = [&](int bin) { return load_lanes(values.data() + bin * L); };
  const auto offset_of = [&](int64_t side) { return positives.offset(side / kSides) + side % kSides * p.strides[2]; };
  for (int64_t begin = 0; begin < sides; begin += L) {
    T distances[L];
    for (int64_t side = begin; side < begin + L; ++side) {
      positives.read(offset_of(side), p.strides[3], bins, &values[side - begin]);
      distances[side - begin] = p.targets.true_distance(positives.at(side / kSides), side % kSides, bins);
    }
    const BinnedDistance<Lanes<T>, decltype(logit_of)> loss(bins, logit_of, load_lanes(distances));
    if (p.losses) store_lanes(values.data(), loss.value());
    for (int bin = 0; p.gradient && bin < bins; ++bin) store_lanes(values.data() + bin * L, loss.slope(bin));
    for (int64_t side = begin; side < std::min(begin + L, sides); ++side) {
      const T scale = positives.scale(side / kSides) / kSides;
      if (p.losses) p.losses[positives.at(side / kSides)] += scale * values[side - begin];
      if (p.gradient) positives.write(offset_of(side), p.strides[3], bins, &values[side - begin], scale);
    }
  }
}

template struct AnchorLossKernels<kIsa, float>;
template struct AnchorLossKernels<kIsa, double>;

}  // namespace mylib::cpu
