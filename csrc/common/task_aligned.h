// The rules of the task-aligned assignment.
#pragma once

#include <cstdint>

#include "common/box_formulas.h"
#include "common/match_boxes.h"
#include "common/rotated_formulas.h"

namespace mylib {

// Where a true box looks for anchors.
template <typename T>
struct Region {
  Box<T> bounds;  // NaN for a region without points
  bool rotated;
  T x, y, half_width, half_height, cos, sin;

  // An upright box leaves out its edges, and a rotated one includes them.
  MYLIB_HOST_DEVICE bool contains(const T* point) const {
    if (!rotated)
      return (point[0] > bounds.x1) & (point[0] < bounds.x2) & (point[1] > bounds.y1) & (point[1] < bounds.y2);
    const T dx = point[0] - x, dy = point[1] - y;
    return (abs_of(dx * cos - dy * sin) <= half_width) & (abs_of(dx * sin + dy * cos) <= half_height);
  }
};

template <typename T>
MYLIB_HOST_DEVICE Region<T> empty_region() {
  return {{T(NAN), T(NAN), T(NAN), T(NAN)}, false, 0, 0, 0, 0, 0, 0};
}

// The side that a true box looks for anchors with.
template <typename T>
MYLIB_HOST_DEVICE T searched_side(T side, T small_side, T min_side) {
  return side < small_side ? min_side : side;
}

template <typename T>
MYLIB_HOST_DEVICE Region<T> upright_region(const T* box, T small_side, T min_side) {
  const T x = (box[0] + box[2]) / 2, half_width = searched_side(box[2] - box[0], small_side, min_side) / 2;
  const T y = (box[1] + box[3]) / 2, half_height = searched_side(box[3] - box[1], small_side, min_side) / 2;
  return {{x - half_width, y - half_height, x + half_width, y + half_height}, false, 0, 0, 0, 0, 0, 0};
}

template <typename T>
MYLIB_HOST_DEVICE Region<T> rotated_region(const T* box, T small_side, T min_side) {
  constexpr T kRoundingMargin = T(1e-5);  // of `contains`, relative to the sides
  const T enlarged[] = {box[0], box[1], searched_side(box[2], small_side, min_side),
                        searched_side(box[3], small_side, min_side), box[4]};
  const Straightened<T> shape(enlarged);
  const T x = box[0], y = box[1], half_width = shape.width / 2, half_height = shape.height / 2;
  // The sum bounds every angle, and stands in where an infinite side would give NaN.
  const T sum = half_width + half_height, cos = abs_of(shape.cos), sin = abs_of(shape.sin);
  const T reach_x = lesser(sum, half_width * cos + half_height * sin) + kRoundingMargin * sum;
  const T reach_y = lesser(sum, half_width * sin + half_height * cos) + kRoundingMargin * sum;
  return {
      {x - reach_x, y - reach_y, x + reach_x, y + reach_y}, true, x, y, half_width, half_height, shape.cos, shape.sin};
}

// A call's arguments. An `object` counts through the true boxes of all images.
template <typename T>
struct TaskAligned {
  int64_t images, anchors, classes, objects, columns;
  int64_t score_strides[3];
  const T *boxes, *points, *truth;
  const int64_t* labels;
  const bool* valid;         // null if all are
  int64_t topk, final_topk;  // at most `anchors`
  T alpha, beta, small_side, min_side, eps;

  MYLIB_HOST_DEVICE bool rotated() const { return columns == 5; }
  MYLIB_HOST_DEVICE bool is_valid(int64_t object) const { return !valid || valid[object]; }
  MYLIB_HOST_DEVICE const T* true_box(int64_t object) const { return truth + object * columns; }

  MYLIB_HOST_DEVICE const T* predicted_box(int64_t image, int64_t anchor) const {
    return boxes + (image * anchors + anchor) * columns;
  }

  MYLIB_HOST_DEVICE bool has_known_label(int64_t object) const {
    return !is_valid(object) || (labels[object] >= 0 && labels[object] < classes);
  }

  MYLIB_HOST_DEVICE int64_t score_offset(int64_t image, int64_t anchor, int64_t object) const {
    return image * score_strides[0] + anchor * score_strides[1] + labels[object] * score_strides[2];
  }

  MYLIB_HOST_DEVICE Region<T> region_of(int64_t object) const {
    if (!is_valid(object)) return empty_region<T>();
    return rotated() ? rotated_region(true_box(object), small_side, min_side)
                     : upright_region(true_box(object), small_side, min_side);
  }
};

template <typename V>
MYLIB_HOST_DEVICE V alignment_overlap(const V* truth, const V* box, bool rotated) {
  PairOptions options;
  options.eps = 1e-7;
  const ProbIou gaussian{options};
  const CompleteIou upright{options};
  return at_least_zero(rotated ? gaussian(gaussian.shape_of(truth), gaussian.shape_of(box))
                               : upright(upright.shape_of(truth), upright.shape_of(box)));
}

template <typename V, typename T>
MYLIB_HOST_DEVICE V alignment_metric(V score, V overlap, T alpha, T beta) {
  const V confidence = alpha == T(1) ? score : alpha == T(0.5) ? sqrt_of(score) : pow_of(score, V(alpha));
  return confidence * pow_of(overlap, V(beta));
}

// An anchor's place in a true box's order of preference.
template <typename T>
struct Rank {
  T metric;
  int64_t anchor;

  MYLIB_HOST_DEVICE bool precedes(const Rank& other) const {
    return outranks(metric, other.metric) || (!outranks(other.metric, metric) && anchor < other.anchor);
  }
};

template <typename T>
struct Alignment {
  T overlap = 0, metric = 0;
};

template <typename T>
MYLIB_HOST_DEVICE Alignment<T> best_of(const Alignment<T>& a, const Alignment<T>& b) {
  return {outranks(b.overlap, a.overlap) ? b.overlap : a.overlap, outranks(b.metric, a.metric) ? b.metric : a.metric};
}

// `best` is over the anchors of the same true box.
template <typename T>
MYLIB_HOST_DEVICE T weight_of(T metric, const Alignment<T>& best, T eps) {
  return ratio(metric * best.overlap, best.metric + eps);
}

}  // namespace mylib
