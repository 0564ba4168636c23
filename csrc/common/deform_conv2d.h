// The geometry of a deformable convolution.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/host_device.h"

namespace mylib::deform {

struct Axis {
  int64_t input, output, kernel, stride, padding, dilation;

  // Where the first tap of an output position lies before any offset.
  MYLIB_HOST_DEVICE int64_t origin(int64_t position) const { return position * stride - padding; }
};

struct Shape {
  int64_t images, channels, filters, groups, offset_groups;
  Axis y, x;

  MYLIB_HOST_DEVICE int64_t taps() const { return y.kernel * x.kernel; }
  MYLIB_HOST_DEVICE int64_t input_area() const { return y.input * x.input; }
  MYLIB_HOST_DEVICE int64_t output_area() const { return y.output * x.output; }
  MYLIB_HOST_DEVICE int64_t group_channels() const { return channels / groups; }
  MYLIB_HOST_DEVICE int64_t group_filters() const { return filters / groups; }
  MYLIB_HOST_DEVICE int64_t offset_group_channels() const { return channels / offset_groups; }
};

// A position exactly at -1 has the value 0, and so reads no pixel, but its right-hand derivative reads pixel 0.
enum class Use { kValue, kDerivative };

// The first of the two pixels around a position that reads none: both are then outside the map.
constexpr int kOutside = -2;

// A position lies `fraction` of the way from pixel `low` to the next. `low` is a whole number from kOutside to the
// map's last pixel, so it is safe to convert. A NaN position reads no pixel and has a NaN fraction.
template <typename V>
struct Cell {
  V low, fraction;
};

struct ScalarMath {
  template <typename T>
  static MYLIB_HOST_DEVICE T select(bool condition, T yes, T no) {
    return condition ? yes : no;
  }
  template <typename T>
  static MYLIB_HOST_DEVICE T floor(T value) {
    return std::floor(value);
  }
};

// V is a number, or a vector of them with a `Math` to match.
template <Use use, typename Math = ScalarMath, typename V>
MYLIB_HOST_DEVICE Cell<V> locate(V position, V size) {
  const auto after_start = use == Use::kValue ? position > V(-1) : position >= V(-1);
  const V inside = Math::select(after_start & (position < size), position, V(kOutside));
  const V low = Math::floor(inside);
  return {low, Math::select(position == position, inside - low, position)};
}

// One value for each corner of a cell, in the order top left, top right, bottom left, bottom right.
template <typename V>
struct Corners {
  V at[4];
};

template <typename V>
MYLIB_HOST_DEVICE Corners<V> bilinear_weights(V down, V right, V scale) {
  const V top = (V(1) - down) * scale, bottom = down * scale, left = V(1) - right;
  return {{top * left, top * right, bottom * left, bottom * right}};
}

template <typename V>
struct Interpolated {
  V value, slope_y, slope_x;
};

template <typename V>
MYLIB_HOST_DEVICE Interpolated<V> interpolate(const Corners<V>& corners, V down, V right) {
  const V up = V(1) - down, left = V(1) - right;
  const V top = corners.at[0] * left + corners.at[1] * right, bottom = corners.at[2] * left + corners.at[3] * right;
  const V slope_x = (corners.at[1] - corners.at[0]) * up + (corners.at[3] - corners.at[2]) * down;
  // Adding 0 * down makes both slopes NaN at a NaN position.
  return {top * up + bottom * down, bottom - top + V(0) * down, slope_x + V(0) * right};
}

}  // namespace mylib::deform
