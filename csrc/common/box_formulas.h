// The overlaps and losses of upright boxes, as formulas for common/box_pairs.h.
//
// A formula turns a box's `kColumns` numbers into a shape, once, and gives a value for two shapes. Steps come in
// torchvision's order, so that they round alike. A ratio is 0 where its divisor is. A loss is always paired.
#pragma once

#include "common/box_iou.h"
#include "common/rotated_iou.h"

namespace mylib {

enum class BoxFormat { kCorners, kCornerAndSides, kCentreAndSides };

// The arguments of all formulas. Each reads its own.
struct PairOptions {
  BoxFormat format = BoxFormat::kCorners;
  OverlapMode mode = OverlapMode::kUnion;
  double eps = 0, variance_floor = 0;
};

template <typename V>
MYLIB_HOST_DEVICE V squared(V x) {
  return x * x;
}

// `value`, unless `other` is NaN.
template <typename V>
MYLIB_HOST_DEVICE V or_nan(V value, V other) {
  return select(other == other, value, other);
}

struct Iou {
  static constexpr int kColumns = 4;
  static constexpr bool kIsLoss = false;
  PairOptions options;

  template <typename V>
  struct Shape {
    Box<V> box;
    V area;
  };

  template <typename V>
  MYLIB_HOST_DEVICE Shape<V> shape_of(const V* row) const {
    const Box<V> box{row[0], row[1], row[2], row[3]};
    if (options.format == BoxFormat::kCorners) return {box, area_of(box)};
    const V x = row[0], y = row[1], width = row[2], height = row[3];
    const V half_width = width * V(0.5), half_height = height * V(0.5);
    const Box<V> corners = options.format == BoxFormat::kCornerAndSides
                               ? Box<V>{x, y, x + width, y + height}
                               : Box<V>{x - half_width, y - half_height, x + half_width, y + half_height};
    // An intersection passes over a NaN in the second box, so the area must show it.
    return {corners, or_nan(or_nan(or_nan(or_nan(width * height, corners.x1), corners.y1), corners.x2), corners.y2)};
  }

  template <typename V>
  MYLIB_HOST_DEVICE V operator()(const Shape<V>& a, const Shape<V>& b) const {
    const V shared = shared_area(a.box, b.box);
    if (options.mode == OverlapMode::kUnion) return ratio(shared, a.area + b.area - shared);
    const V divisor = options.mode == OverlapMode::kFirst ? a.area : lesser(a.area, b.area);
    return ratio(shared, or_nan(divisor, b.area));
  }
};

// What is taken off the IoU: the empty part of the hull (GIoU), the distance of the centres (DIoU), or that and the
// difference in aspect (CIoU).
enum class Penalty { kHull, kDistance, kDistanceAndAspect };

// The overlap or, with `kLoss`, 1 less it. As in torchvision, only the losses add `eps` to areas.
template <Penalty kPenalty, bool kLoss>
struct PenalisedIou {
  static constexpr int kColumns = 4;
  static constexpr bool kIsLoss = kLoss;
  PairOptions options;

  template <typename V>
  struct Shape {
    Box<V> box;
    V area, x, y, aspect;
  };

  template <typename V>
  MYLIB_HOST_DEVICE Shape<V> shape_of(const V* row) const {
    const Box<V> box{row[0], row[1], row[2], row[3]};
    V aspect(0);
    if constexpr (kPenalty == Penalty::kDistanceAndAspect) aspect = aspect_angle(box.width(), box.height());
    return {box, area_of(box), (box.x1 + box.x2) * V(0.5), (box.y1 + box.y2) * V(0.5), aspect};
  }

  template <typename V>
  MYLIB_HOST_DEVICE V operator()(const Shape<V>& a, const Shape<V>& b) const {
    const V overlap = penalised(a, b);
    return kLoss ? V(1) - overlap : overlap;
  }

 private:
  // torchvision's CIoU loss gives its `eps` to the aspect's weight alone, and uses this one for the rest.
  static constexpr double kCompleteLossEps = 1e-7;

  // atan(width / height), written so that it has a slope at a height of 0.
  template <typename V>
  static MYLIB_HOST_DEVICE V aspect_angle(V width, V height) {
    const auto wide = abs_of(width) > abs_of(height);
    const V angle = atan_of(ratio(select(wide, height, width), select(wide, width, height)));
    const V right_angle = select(width < V(0), V(-kPi / 2), V(kPi / 2)) * select(height < V(0), V(-1), V(1));
    return select(wide, right_angle - angle, angle);
  }

  template <typename V>
  MYLIB_HOST_DEVICE V penalised(const Shape<V>& a, const Shape<V>& b) const {
    const V eps(kLoss && kPenalty == Penalty::kDistanceAndAspect ? kCompleteLossEps : options.eps);
    const V shared = shared_area(a.box, b.box), either = a.area + b.area - shared;
    const V iou = ratio(shared, kLoss ? either + eps : either);
    V width = greater(a.box.x2, b.box.x2) - lesser(a.box.x1, b.box.x1);
    V height = greater(a.box.y2, b.box.y2) - lesser(a.box.y1, b.box.y1);
    if constexpr (!kLoss) width = at_least_zero(width), height = at_least_zero(height);
    if constexpr (kPenalty == Penalty::kHull) {
      const V hull = width * height;
      return iou - ratio(hull - either, kLoss ? hull + eps : hull);
    } else {
      const V near = iou - ratio(squared(a.x - b.x) + squared(a.y - b.y), squared(width) + squared(height) + eps);
      if constexpr (kPenalty == Penalty::kDistance) {
        return near;
      } else {
        const V mismatch = V(4 / (kPi * kPi)) * squared(a.aspect - b.aspect);
        return near - constant_of(ratio(mismatch, V(1) - iou + mismatch + V(options.eps))) * mismatch;
      }
    }
  }
};

using CompleteIou = PenalisedIou<Penalty::kDistanceAndAspect, false>;

}  // namespace mylib
