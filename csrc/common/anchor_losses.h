// The targets and the formulas of the losses that are taken anchor by anchor.
#pragma once

#include <cstdint>

#include "common/box_pairs.h"
#include "common/logit_entropy.h"
#include "common/match_boxes.h"
#include "common/route.h"

namespace mylib {

constexpr int kSides = 4;

// What the anchors should predict, in contiguous arrays. One that a loss does not have is null. `at` counts through
// the anchors of all images.
template <typename T>
struct AnchorTargets {
  int64_t images, anchors, objects;
  int columns;  // of `truth`
  const int64_t* matches;
  const int64_t* labels;  // each true box's class or, for masks, its instance
  int64_t label_count;
  const T *weights, *class_weights, *truth, *points, *strides;
  double variance_floor;

  MYLIB_HOST_DEVICE int64_t count() const { return images * anchors; }
  MYLIB_HOST_DEVICE bool is_positive(int64_t at) const { return matches[at] != kBackground; }
  MYLIB_HOST_DEVICE int64_t object_of(int64_t at) const { return at / anchors * objects + matches[at]; }
  MYLIB_HOST_DEVICE int64_t label_of(int64_t at) const { return is_positive(at) ? labels[object_of(at)] : kBackground; }
  MYLIB_HOST_DEVICE const T* true_box(int64_t at) const { return truth + object_of(at) * columns; }
  MYLIB_HOST_DEVICE T stride_of(int64_t at) const { return strides ? strides[at % anchors] : T(1); }

  MYLIB_HOST_DEVICE bool has_known_match(int64_t at) const {
    return matches[at] >= kBackground && matches[at] < objects;
  }

  MYLIB_HOST_DEVICE bool has_known_label(int64_t at) const {
    return !labels || !is_positive(at) || (label_of(at) >= 0 && label_of(at) < label_count);
  }

  // In the units that the anchor predicts in.
  MYLIB_HOST_DEVICE T true_column(int64_t at, int column) const {
    return column < 4 ? true_box(at)[column] / stride_of(at) : true_box(at)[column];
  }

  // From the anchor's point to the left, top, right or bottom side, in the same units, and within reach of the bins.
  MYLIB_HOST_DEVICE T true_distance(int64_t at, int side, int bins) const {
    const T *box = true_box(at), *point = points + at % anchors * 2;
    const int axis = side % 2;
    T distance = side < 2 ? point[axis] - box[side] : box[side] - point[axis];
    if (columns == 5) {
      const T radians = box[4] * T(kPi / 180), cos = cos_of(radians), sin = sin_of(radians);
      const T dx = point[0] - box[0], dy = point[1] - box[1];
      const T offset = axis == 0 ? dx * cos - dy * sin : dx * sin + dy * cos;
      distance = box[2 + axis] / 2 + (side < 2 ? offset : -offset);
    }
    return lesser(at_least_zero(distance / stride_of(at)), static_cast<T>(bins - 1.01));
  }

  MYLIB_HOST_DEVICE Window window_of(int64_t at, int32_t height, int32_t width) const {
    const T* box = true_box(at);
    const double wide[] = {box[0], box[1], box[2], box[3]};
    return window_inside(wide, height, width);
  }

  // A box without area gives 0.
  MYLIB_HOST_DEVICE T over_area(T value, int64_t at) const {
    const T* box = true_box(at);
    const T area = (box[2] - box[0]) * (box[3] - box[1]);
    return area > 0 ? value / area : T(0);
  }
};

// The loss of a predicted box against a true one, which have `kColumns` numbers each. A true box that is not finite
// makes the loss and all of its slopes NaN.
template <int kColumns>
struct AnchorBoxLoss {
  using Formula = std::conditional_t<kColumns == 5, ProbIou, PenalisedIou<Penalty::kDistanceAndAspect, true>>;
  Formula formula;

  MYLIB_HOST_DEVICE explicit AnchorBoxLoss(double variance_floor)
      : formula{{BoxFormat::kCorners, OverlapMode::kUnion, 1e-7, variance_floor}} {}

  template <typename V>
  MYLIB_HOST_DEVICE V value(const V* box, const V* truth) const {
    const V result = formula(formula.shape_of(box), formula.shape_of(truth));
    return (Formula::kIsLoss ? result : V(1) - result) + zero_if_finite(truth);
  }

  template <typename V>
  MYLIB_HOST_DEVICE V slope(const V* box, const V* truth, int column) const {
    const V result = slope_of(formula, box, truth, column);
    return (Formula::kIsLoss ? result : V(0) - result) + zero_if_finite(truth);
  }

  template <typename V>
  static MYLIB_HOST_DEVICE V zero_if_finite(const V* box) {
    V sum(0);
    for (int c = 0; c < kColumns; ++c) sum = sum + box[c] * V(0);
    return sum;
  }
};

// The cross-entropy of a softmax over bins against a distance, which the two nearest bins share. `logit_of(bin)` reads.
template <typename V, typename LogitOf>
class BinnedDistance {
 public:
  MYLIB_HOST_DEVICE BinnedDistance(int bins, LogitOf logit_of, V distance)
      : bins_(bins), logit_of_(logit_of), distance_(distance), peak_(logit_of(0)), total_(0) {
    for (int bin = 1; bin < bins; ++bin) peak_ = greater(peak_, logit_of(bin));
    for (int bin = 0; bin < bins; ++bin) total_ = total_ + odds(bin);
  }

  MYLIB_HOST_DEVICE V value() const {
    V sum = log_of(total_);
    for (int bin = 0; bin < bins_; ++bin) {
      sum = sum + select(share(bin) == V(0), V(0), share(bin) * (peak_ - logit_of_(bin)));
    }
    return sum;
  }

  MYLIB_HOST_DEVICE V slope(int bin) const { return odds(bin) / total_ - share(bin); }

 private:
  MYLIB_HOST_DEVICE V odds(int bin) const { return Logistic<V>::exp_of_minus(peak_ - logit_of_(bin)); }
  MYLIB_HOST_DEVICE V share(int bin) const { return at_least_zero(V(1) - abs_of(distance_ - V(bin))); }

  int bins_;
  LogitOf logit_of_;
  V distance_, peak_, total_;
};

}  // namespace mylib
