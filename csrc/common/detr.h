// The arithmetic of DETR's matching cost and losses. Boxes are (cx, cy, w, h).
#pragma once

#include "common/box_pairs.h"
#include "common/logistic.h"

namespace mylib {

// Contiguous predictions of every layer, and the padded objects. A "query" counts through layers and images too.
template <typename T>
struct DetrBatch {
  int64_t layers, images, queries, classes, objects;
  const void* logits;  // T or, beside float, a half type
  const T *boxes, *truth;
  const int64_t* labels;

  MYLIB_HOST_DEVICE int64_t all_queries() const { return layers * images * queries; }
  MYLIB_HOST_DEVICE int64_t image_of(int64_t query) const { return query / queries % images; }
};

struct DetrCostOptions {
  bool softmax;
  double class_weight, l1_weight, giou_weight, alpha, gamma, eps;
};

enum class ClassLoss { kFocal, kVarifocal, kCrossEntropy };

struct DetrLossOptions {
  ClassLoss kind;
  double positive_weight, negative_weight, gamma;
  bool detach_focus;
  double background_weight, eps;
};

// A layer's result has these columns.
enum DetrTerm { kClassTerm, kL1Term, kGiouTerm, kDetrTerms };

// The probabilities that a logit gives its class and the opposite. Neither is found as 1 less the other.
template <typename V>
struct Sigmoid {
  V logit, odds, yes, no;

  MYLIB_HOST_DEVICE explicit Sigmoid(V logit) : logit(logit), odds(Logistic<V>::exp_of_minus(abs_of(logit))) {
    const V likely = V(1) / (V(1) + odds), unlikely = odds * likely;
    yes = select(logit < V(0), unlikely, likely), no = select(logit < V(0), likely, unlikely);
  }

  MYLIB_HOST_DEVICE V minus_log_yes() const {
    return at_least_zero(V(0) - logit) + Logistic<V>::log1p_of_fraction(odds);
  }
  MYLIB_HOST_DEVICE V minus_log_no() const { return at_least_zero(logit) + Logistic<V>::log1p_of_fraction(odds); }
};

// Boxes

using GiouLoss = PenalisedIou<Penalty::kHull, true>;

template <typename V>
MYLIB_HOST_DEVICE GiouLoss::Shape<V> shape_of_centred(const V* box) {
  const V reach_x = box[2] * V(0.5), reach_y = box[3] * V(0.5);
  const V corners[4] = {box[0] - reach_x, box[1] - reach_y, box[0] + reach_x, box[1] + reach_y};
  return GiouLoss{}.shape_of(corners);
}

template <typename V>
MYLIB_HOST_DEVICE V giou_loss_of(const V* box, const V* truth, double eps) {
  GiouLoss loss{};
  loss.options.eps = eps;
  return loss(shape_of_centred(box), shape_of_centred(truth));
}

template <typename V>
MYLIB_HOST_DEVICE V l1_loss_of(const V* box, const V* truth) {
  return abs_of(box[0] - truth[0]) + abs_of(box[1] - truth[1]) + abs_of(box[2] - truth[2]) + abs_of(box[3] - truth[3]);
}

// The gradient of one of a box's four numbers. `upstream` has a value for each DetrTerm.
template <typename T>
MYLIB_HOST_DEVICE T box_gradient_of(const T* box, const T* truth, int column, const T* upstream, double eps) {
  Dual<T> moving[4], fixed[4];
  for (int c = 0; c < 4; ++c) moving[c] = {box[c], T(c == column)}, fixed[c] = {truth[c], T(0)};
  const T sign = T(box[column] > truth[column]) - T(box[column] < truth[column]);
  const Dual<T> loss = giou_loss_of(moving, fixed, eps);
  return upstream[kL1Term] * sign + upstream[kGiouTerm] * or_nan(loss.slope, loss.value);
}

// The matching cost

template <typename V>
MYLIB_HOST_DEVICE V focal_cost_of(V logit, const DetrCostOptions& options) {
  const V floor(1e-8);  // Deformable DETR adds this to each probability
  const Sigmoid<V> p(logit);
  const auto focus = [&](V error) { return options.gamma == 2 ? error * error : pow_of(error, V(options.gamma)); };
  return V(1 - options.alpha) * focus(p.yes) * log_of(p.no + floor) -
         V(options.alpha) * focus(p.no) * log_of(p.yes + floor);
}

template <typename V>
MYLIB_HOST_DEVICE V matching_cost_of(V class_cost, const V* box, const V* truth, const DetrCostOptions& options) {
  return V(options.l1_weight) * l1_loss_of(box, truth) + V(options.class_weight) * class_cost +
         V(options.giou_weight) * (giou_loss_of(box, truth, options.eps) - V(1));
}

// The class losses of sigmoids. With `kSlope`, each gives its derivative along the logit.

// p^gamma * -log(1 - p), for a class that is not the query's. The focal and the varifocal loss share it.
template <bool kSlope, typename V>
MYLIB_HOST_DEVICE V absent_class_loss(V logit, const DetrLossOptions& options) {
  const Sigmoid<V> p(logit);
  const V gamma(options.gamma), entropy = p.minus_log_no();
  const V focus = options.gamma == 2   ? p.yes * p.yes
                  : options.gamma == 0 ? V(1)
                                       : Logistic<V>::exp_of_minus(gamma * p.minus_log_yes());
  if constexpr (!kSlope) return focus * entropy;
  // `p.no` is 0 long before the entropy reaches this bound, and must not meet an infinity.
  return focus * (options.detach_focus ? p.yes : p.yes + gamma * p.no * lesser(entropy, V(1000)));
}

// For the class of the query's object. The varifocal loss aims at the IoU of the two boxes, and weighs by it.
template <bool kSlope, typename T>
MYLIB_HOST_DEVICE T present_class_loss(T logit, const T* box, const T* truth, const DetrLossOptions& options) {
  if (options.kind == ClassLoss::kFocal) {
    return T(kSlope ? -options.positive_weight : options.positive_weight) * absent_class_loss<kSlope>(-logit, options);
  }
  const GiouLoss::Shape<T> a = shape_of_centred(box), b = shape_of_centred(truth);
  const T shared = shared_area(a.box, b.box), iou = ratio(shared, a.area + b.area - shared + T(options.eps));
  const Sigmoid<T> p(logit);
  return iou * (kSlope ? p.yes - iou : iou * p.minus_log_yes() + (1 - iou) * p.minus_log_no());
}

}  // namespace mylib
