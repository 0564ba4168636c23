// The differentiable overlaps of rotated boxes (cx, cy, w, h, degrees), as formulas for common/box_pairs.h.
#pragma once

#include "common/box_formulas.h"
#include "common/rotated_iou.h"

namespace mylib {

// A box with its angle brought within 45 degrees of 0, and its sides swapped to suit. Multiples of 90 are exact.
template <typename V>
struct Straightened {
  V width, height, cos, sin;

  MYLIB_HOST_DEVICE explicit Straightened(const V* row) {
    const V quarters = floor_of(row[4] / V(90) + V(0.5));
    const V radians = (row[4] - V(90) * quarters) * V(kPi / 180);
    const auto even = quarters == V(2) * floor_of(quarters * V(0.5));
    width = select(even, row[2], row[3]), height = select(even, row[3], row[2]);
    cos = cos_of(radians), sin = sin_of(radians);
  }
};

// 1 - sqrt(1 - exp(-B)), for the Bhattacharyya distance B of two Gaussians.
//
// exp(-B) is exp(-separation) / stretch. Both parts are built from squares, so nothing cancels for thin boxes or for
// equal ones, where the square root would magnify the error.
struct ProbIou {
  static constexpr int kColumns = 5;
  static constexpr bool kIsLoss = false;
  PairOptions options;

  template <typename V>
  struct Shape {
    V x, y, cos, sin;
    V along, across;  // the standard deviations
  };

  template <typename V>
  MYLIB_HOST_DEVICE Shape<V> shape_of(const V* row) const {
    const Straightened<V> box(row);
    const V floor(options.variance_floor);
    return {row[0],
            row[1],
            box.cos,
            box.sin,
            sqrt_of(squared(box.width) / V(12) + floor),
            sqrt_of(squared(box.height) / V(12) + floor)};
  }

  template <typename V>
  MYLIB_HOST_DEVICE V operator()(const Shape<V>& a, const Shape<V>& b) const {
    const V eps(options.eps), dx = b.x - a.x, dy = b.y - a.y;
    const V cos = a.cos * b.cos + a.sin * b.sin, sin = a.cos * b.sin - a.sin * b.cos;
    // The determinant of the sum of the covariances is `least` for equal shapes, and greater by `excess` otherwise.
    const V a_size = a.along * a.across, b_size = b.along * b.across, least = V(4) * a_size * b_size;
    const V excess = squared(a_size - b_size) + squared(cos * (a.along * b.across - a.across * b.along)) +
                     squared(sin * (a.along * b.along - a.across * b.across));
    const V determinant = least + excess, divisor = least + eps;
    const V separation = (spread_across(a, dx, dy) + spread_across(b, dx, dy)) / (V(4) * (determinant + eps));
    V gap(1);
    if (!in_every_lane(separation > V(kFarthest))) {  // Most pairs in a matrix are far apart.
      const V stretch = sqrt_of(determinant / divisor + eps);
      const V decay = expm1_of(V(0) - lesser(separation, V(kFarthest))), affinity = (decay + V(1)) / stretch;
      const V stretch_less_one = ((excess - eps) / divisor + eps) / (stretch + V(1));
      gap = select(affinity < V(0.5), V(1) - affinity, (stretch_less_one - decay) / stretch);
    }
    return select(divisor == V(0), V(0), V(1) - sqrt_of(greater(gap, eps) + eps));
  }

  // Without an eps, two shapes whose ProbIoU is above `threshold` have envelopes of this reach that meet.
  static double reach_for(double threshold) {
    const double least_affinity = 1 - squared(1 - threshold) - 1e-5;  // room for rounding, as is the factor below
    return 2.02 * std::sqrt(least_affinity > 0 ? -std::log(least_affinity) : kFarthest);
  }

  // `reach` standard deviations to each side.
  template <typename T>
  static MYLIB_HOST_DEVICE Box<double> envelope_of(const Shape<T>& shape, double reach) {
    const double x = shape.x, y = shape.y, along = shape.along, across = shape.across;
    const double dx = reach * sqrt_of(squared(along * shape.cos) + squared(across * shape.sin)) + abs_of(x) * 1e-15;
    const double dy = reach * sqrt_of(squared(along * shape.sin) + squared(across * shape.cos)) + abs_of(y) * 1e-15;
    return {x - dx, y - dy, x + dx, y + dy};
  }

 private:
  static constexpr double kFarthest = 40;  // from this separation on, 1 - exp(-separation) is 1 even in double

  // The offset's quadratic form under the adjugate of the shape's covariance.
  template <typename V>
  static MYLIB_HOST_DEVICE V spread_across(const Shape<V>& s, V dx, V dy) {
    return squared(s.across * (dx * s.cos - dy * s.sin)) + squared(s.along * (dx * s.sin + dy * s.cos));
  }
};

// 1 less the exact IoU. V is made of doubles.
struct RotatedIouLoss {
  static constexpr int kColumns = 5;
  static constexpr bool kIsLoss = true;
  PairOptions options;

  template <typename V>
  using Shape = TurnedBox<V>;

  template <typename V>
  MYLIB_HOST_DEVICE Shape<V> shape_of(const V* row) const {
    const Straightened<V> box(row);
    const V zero_if_finite = constant_of((row[0] + row[1] + row[2] + row[3] + row[4]) * V(0));
    const V area = at_least_zero(box.width) * at_least_zero(box.height) + zero_if_finite;
    return {row[0], row[1], box.width * V(0.5), box.height * V(0.5), box.cos, box.sin, area};
  }

  template <typename V>
  MYLIB_HOST_DEVICE V operator()(const Shape<V>& a, const Shape<V>& b) const {
    RotatedPair<V> pair;
    const auto meet = pair_in_frame_of(a, b, pair) & (a.area > V(0)) & (b.area > V(0));
    const V iou = iou_of_areas(pair.shared_area(), a.area, b.area);
    return V(1) - select(meet, iou, constant_of((a.area + b.area) * V(0)));
  }
};

}  // namespace mylib
