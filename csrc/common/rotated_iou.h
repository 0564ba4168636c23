// The IoU of rotated boxes, in double precision.
//
// In the frame of one box, that box is an upright rectangle. Clamping the other's outline to it leaves a closed curve
// that encloses exactly their intersection, so the area is a sum over four edges. There is no list of vertices to sort
// and no case that depends on the sign of a rounding error: near-identical boxes and shared edges are ordinary input.
#pragma once

#include <cmath>

#include "common/box_iou.h"
#include "common/host_device.h"

namespace mylib {

constexpr double kPi = 3.14159265358979323846;

template <typename V>
struct TurnedBox {
  V x, y;                     // the centre
  V half_width, half_height;  // the width runs along (cos, -sin), as y points down
  V cos, sin;
  V area;  // 0 if a side is not positive, NaN if a value is not finite
};

using RotatedBox = TurnedBox<double>;

// From (cx, cy, w, h, degrees). Multiples of 90 degrees are exact, so upright boxes that touch have IoU 0.
template <typename T>
MYLIB_HOST_DEVICE RotatedBox rotated_box(const T* row) {
  const double x = row[0], y = row[1], width = row[2], height = row[3], angle = row[4];
  const double area = width * height;
  const double magnitude = ::fabs(x) + ::fabs(y) + ::fabs(width) + ::fabs(height);
  if (!(magnitude < 1e150 && angle - angle == 0)) return {0, 0, 0, 0, 1, 0, NAN};  // areas must not overflow
  if (!(width > 0 && area > 0)) return {x, y, 0, 0, 1, 0, 0};
  const double within_half_turn = ::fmod(angle, 180.0);  // a half turn maps a box onto itself
  const double quarters = ::rint(within_half_turn / 90);
  const double half_turns = (within_half_turn - 90 * quarters) / 180;
#if defined(__CUDA_ARCH__)
  const double cos = ::cospi(half_turns), sin = ::sinpi(half_turns);
#else
  const double cos = std::cos(kPi * half_turns), sin = std::sin(kPi * half_turns);
#endif
  if (::fabs(quarters) == 1) return {x, y, height / 2, width / 2, cos, sin, area};
  return {x, y, width / 2, height / 2, cos, sin, area};
}

// An upright box that contains `box`, rounding included.
MYLIB_HOST_DEVICE Box<double> envelope_of(const RotatedBox& box) {
  const double cos = ::fabs(box.cos), sin = ::fabs(box.sin);
  const double reach_x = (box.half_width * cos + box.half_height * sin) * (1 + 1e-12) + ::fabs(box.x) * 1e-15;
  const double reach_y = (box.half_width * sin + box.half_height * cos) * (1 + 1e-12) + ::fabs(box.y) * 1e-15;
  return {box.x - reach_x, box.y - reach_y, box.x + reach_x, box.y + reach_y};
}

// Two boxes in the frame of the first. V is made of doubles.
template <typename V>
struct RotatedPair {
  V half_width, half_height;  // of the first, which is upright at the origin
  V x, y;                     // the centre of the second
  V ux, uy, vx, vy;           // from there to the middles of two of its edges

  MYLIB_HOST_DEVICE V shared_area() const {
    const V xs[4] = {x - ux - vx, x + ux - vx, x + ux + vx, x - ux + vx};
    const V ys[4] = {y - uy - vy, y + uy - vy, y + uy + vy, y - uy + vy};
    V sum(0.0);
    for (int i = 0; i < 4; ++i) sum = sum + clamped_integral(xs[i], ys[i], xs[(i + 1) % 4], ys[(i + 1) % 4]);
    return sum;
  }

 private:
  MYLIB_HOST_DEVICE static V clamp_to(V value, V reach) { return lesser(greater(value, V(0.0) - reach), reach); }

  // The integral of x dy along an edge, with both coordinates clamped to the first box.
  MYLIB_HOST_DEVICE V clamped_integral(V x0, V y0, V x1, V y1) const {
    const V y_in = clamp_to(y0, half_height), y_out = clamp_to(y1, half_height);
    const V x_in = x0 + (x1 - x0) * fraction_between(y_in, y0, y1, 0);
    const V x_out = x0 + (x1 - x0) * fraction_between(y_out, y0, y1, 1);
    // From x_in to x_out the clamped x stays at `first`, moves to `last`, and stays there.
    const V first = clamp_to(x_in, half_width), last = clamp_to(x_out, half_width);
    const V weight = (fraction_between(first, x_in, x_out, 0) + fraction_between(last, x_in, x_out, 1)) * V(0.5);
    return (last + (first - last) * weight) * (y_out - y_in);
  }
};

// Sets `pair` for two boxes of positive area. False if an edge separates them, so that their IoU is exactly 0.
template <typename V>
MYLIB_HOST_DEVICE auto pair_in_frame_of(const TurnedBox<V>& a, const TurnedBox<V>& b, RotatedPair<V>& pair) {
  const V dx = b.x - a.x, dy = b.y - a.y;
  const V x = dx * a.cos - dy * a.sin, y = dx * a.sin + dy * a.cos;
  const V cos = a.cos * b.cos + a.sin * b.sin, sin = a.cos * b.sin - a.sin * b.cos;
  pair = {a.half_width,        a.half_height,      x, y, b.half_width * cos, V(0) - b.half_width * sin,
          b.half_height * sin, b.half_height * cos};
  const V along = abs_of(cos), across = abs_of(sin);
  return (abs_of(x) < a.half_width + b.half_width * along + b.half_height * across) &
         (abs_of(y) < a.half_height + b.half_width * across + b.half_height * along) &
         (abs_of(x * cos - y * sin) < b.half_width + a.half_width * along + a.half_height * across) &
         (abs_of(x * sin + y * cos) < b.half_height + a.half_width * across + a.half_height * along);
}

// The error grows with the area of the box that clamps, so the smaller one does.
MYLIB_HOST_DEVICE bool pair_up(const RotatedBox& first, const RotatedBox& second, RotatedPair<double>& pair) {
  const RotatedBox a = second.area < first.area ? second : first, b = second.area < first.area ? first : second;
  return pair_in_frame_of(a, b, pair);
}

template <typename V>
MYLIB_HOST_DEVICE V iou_of_areas(V shared, V first, V second, OverlapMode mode = OverlapMode::kUnion) {
  const V smaller = lesser(first, second), possible = lesser(smaller, greater(V(0), shared));
  if (mode != OverlapMode::kUnion) return possible / (mode == OverlapMode::kFirst ? first : smaller);
  return possible / (greater(first, second) + (smaller - possible));
}

// 0 if a box is empty, and NaN if one is not finite.
MYLIB_HOST_DEVICE double rotated_iou(const RotatedBox& first, const RotatedBox& second,
                                     OverlapMode mode = OverlapMode::kUnion) {
  if (!(first.area > 0 && second.area > 0)) return first.area * second.area;
  RotatedPair<double> pair;
  return pair_up(first, second, pair) ? iou_of_areas(pair.shared_area(), first.area, second.area, mode) : 0;
}

// As an IoU is reported and compared: in float32, unless the boxes are float64.
MYLIB_HOST_DEVICE double rounded_iou(double iou, bool boxes_are_double) {
  return boxes_are_double ? iou : static_cast<float>(iou);
}

}  // namespace mylib
