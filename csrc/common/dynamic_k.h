// The rules of the dynamic-k assignment.
//
// The class cost of a pair sums over all classes, but only the true box's own class has a target above 0. So each
// anchor sums its classes once, as if it were background, and a pair exchanges one term of that sum.
#pragma once

#include <cfloat>
#include <cstdint>

#include "common/box_iou.h"
#include "common/logit_entropy.h"
#include "common/match_boxes.h"

namespace mylib {

// Takes the place of the background cost of an anchor that no true box may claim.
constexpr double kNoCandidate = -1;

template <typename V>
struct AnchorPlace {
  V x, y, stride_x, stride_y;
};

template <typename V>
struct PairCost {
  V iou, cost;
};

// A call's arguments, all contiguous. An `object` counts through the true boxes of all images.
template <typename T>
struct DynamicK {
  int64_t images, anchors, classes, objects;
  const T *scores, *boxes, *points, *strides, *truth;  // an anchor has two strides
  const T* centres;                                    // null for those of the boxes
  const int64_t* labels;
  const bool* valid;  // null if all are
  bool soft;          // RTMDet's rule
  int64_t topk;       // at most `anchors`
  T radius, iou_weight, class_weight;

  MYLIB_HOST_DEVICE bool is_valid(int64_t object) const { return !valid || valid[object]; }

  MYLIB_HOST_DEVICE bool has_known_label(int64_t object) const {
    return !is_valid(object) || (labels[object] >= 0 && labels[object] < classes);
  }

  MYLIB_HOST_DEVICE T centre(int64_t object, int axis) const {
    return centres ? centres[2 * object + axis] : (truth[4 * object + axis] + truth[4 * object + 2 + axis]) / 2;
  }

  template <typename V>
  MYLIB_HOST_DEVICE Box<V> true_box(int64_t object) const {
    const T* box = truth + 4 * object;
    return {V(box[0]), V(box[1]), V(box[2]), V(box[3])};
  }

  // How many of the box and, for SimOTA, the square around its centre hold the anchor.
  template <typename V>
  MYLIB_HOST_DEVICE V regions_holding(int64_t object, const AnchorPlace<V>& at) const {
    const V in_box = holds(true_box<V>(object), at);
    if (soft) return in_box;
    const V x(centre(object, 0)), y(centre(object, 1)), dx = V(radius) * at.stride_x, dy = V(radius) * at.stride_y;
    return in_box + holds<V>({x - dx, y - dy, x + dx, y + dy}, at);
  }

  template <typename V>
  MYLIB_HOST_DEVICE V background_term(V score) const {
    return soft ? soft_term(score, V(0)) : V(0) - greater(log1p_of(V(0) - score), V(kLeastLogarithm));
  }

  // `background` is the sum of the anchor's background terms, and `score` is for the object's class. A cost that is NaN
  // or huge becomes the largest float, and an IoU that is NaN becomes 0.
  template <typename V>
  MYLIB_HOST_DEVICE PairCost<V> measure(int64_t object, const AnchorPlace<V>& at, const Box<V>& box, V score,
                                        V background) const {
    const Box<V> wanted = true_box<V>(object);
    const V shared = shared_area(box, wanted);
    const V iou = shared / greater(area_of(box) + area_of(wanted) - shared, V(1e-6));
    const V own_term = soft ? soft_term(score, iou) : V(0) - greater(log_of(score), V(kLeastLogarithm));
    const V of_classes = background - background_term(score) + own_term;
    const V cost = of_classes * V(class_weight) - log_of(iou + V(1e-7)) * V(iou_weight) + place_cost(object, at);
    return {select(iou > V(0), lesser(iou, V(1)), V(0)), select(cost < V(FLT_MAX), cost, V(FLT_MAX))};
  }

  // From the sum of the best IoUs.
  MYLIB_HOST_DEVICE int64_t claim_count(T sum) const {
    return lesser(greater(static_cast<int64_t>(sum), int64_t{1}), topk);
  }

 private:
  static constexpr double kLeastLogarithm = -100, kOutsideCost = 1e5, kLn10 = 2.302585092994046;

  template <typename V>
  static MYLIB_HOST_DEVICE V holds(const Box<V>& box, const AnchorPlace<V>& at) {
    return select((at.x > box.x1) & (at.y > box.y1) & (at.x < box.x2) & (at.y < box.y2), V(1), V(0));
  }

  template <typename V>
  static MYLIB_HOST_DEVICE V soft_term(V logit, V target) {
    const V error = logit_entropy_slope(logit, target);
    return logit_entropy(logit, target) * (error * error);
  }

  template <typename V>
  MYLIB_HOST_DEVICE V place_cost(int64_t object, const AnchorPlace<V>& at) const {
    if (!soft) return select(regions_holding(object, at) == V(2), V(0), V(kOutsideCost));
    const V dx = at.x - V(centre(object, 0)), dy = at.y - V(centre(object, 1));
    return exp_of((sqrt_of(dx * dx + dy * dy) / at.stride_x - V(radius)) * V(kLn10));
  }
};

}  // namespace mylib
