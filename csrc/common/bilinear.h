// Bilinear sampling of a map with zeros around it. Positions count pixels, with pixel 0 at 0.
//
// A sample is located in a cell of 2×2 pixels, which may lie partly or wholly outside the map. Its value is the
// weighted sum of the corners that lie inside. Nothing here branches, and V is a number or a vector of them.
#pragma once

#include <cstdint>

#include "common/host_device.h"
#include "common/numeric.h"

namespace mylib::bilinear {

// One value for each corner of a cell. Corners are numbered 2 × row + column.
template <typename V>
struct Corners {
  V at[4];
};

// A corner's weight times `scale`, for a sample that lies `down` and `right` of the top left corner.
template <typename V>
MYLIB_HOST_DEVICE V corner_weight(int corner, V down, V right, V scale) {
  return (corner / 2 ? down : V(1) - down) * scale * (corner % 2 ? right : V(1) - right);
}

template <typename V>
MYLIB_HOST_DEVICE Corners<V> weights(V down, V right, V scale) {
  return {{corner_weight(0, down, right, scale), corner_weight(1, down, right, scale),
           corner_weight(2, down, right, scale), corner_weight(3, down, right, scale)}};
}

MYLIB_HOST_DEVICE bool has_pixel(int32_t row, int32_t column, int32_t height, int32_t width) {
  return (static_cast<uint32_t>(column) < static_cast<uint32_t>(width)) &
         (static_cast<uint32_t>(row) < static_cast<uint32_t>(height));
}

// A position exactly at -1 has the value 0, and so reads no pixel, but its right-hand derivative reads pixel 0.
enum class Use { kValue, kDerivative };

// The first of the two pixels around a position that reads none: both are then outside the map.
constexpr int kOutside = -2;

// A position lies `fraction` of the way from pixel `low` to the next. `low` is a whole number from kOutside to the
// map's last pixel, so it is safe to convert. A NaN position reads no pixel and has a NaN fraction.
template <typename V>
struct Between {
  V low, fraction;
};

template <Use use, typename V>
MYLIB_HOST_DEVICE Between<V> locate(V position, V size) {
  const auto after_start = use == Use::kValue ? position > V(-1) : position >= V(-1);
  const V inside = select(after_start & (position < size), position, V(kOutside));
  const V low = floor_of(inside);
  return {low, select(position == position, inside - low, position)};
}

// The cell of one sample, in integers. It reads the pixels that `locate<Use::kDerivative>` does, and is for loops over
// samples that the compiler should vectorise: it would not if they held a floor or a choice of a constant.
template <typename T>
struct Cell {
  int32_t top, left;
  T down, right;  // both NaN if a coordinate is; the cell is then outside

  MYLIB_HOST_DEVICE Cell(T y, T x, int32_t height, int32_t width) {
    const T nan_or_zero = (x != x ? x : T(0)) + (y != y ? y : T(0));
    down = split(y, height, top) + nan_or_zero;
    right = split(x, width, left) + nan_or_zero;
  }

  // For coordinates in which the map's outer edges are at 0 and 1.
  static MYLIB_HOST_DEVICE Cell at_normalized(T y, T x, int32_t height, int32_t width) {
    return {y * static_cast<T>(height) - T(0.5), x * static_cast<T>(width) - T(0.5), height, width};
  }

  MYLIB_HOST_DEVICE bool has_corner(int corner, int32_t height, int32_t width) const {
    return has_pixel(top + corner / 2, left + corner % 2, height, width);
  }

  MYLIB_HOST_DEVICE T weight(int corner, T scale) const { return corner_weight(corner, down, right, scale); }

 private:
  static MYLIB_HOST_DEVICE T split(T position, int32_t size, int32_t& whole) {
    const T extent = static_cast<T>(size), lowest = -extent - 1;
    position = position > lowest ? position : lowest;  // NaN too
    position = position < extent + 1 ? position : extent + 1;
    whole = static_cast<int32_t>(position);
    whole -= position < static_cast<T>(whole);
    return position - static_cast<T>(whole);
  }
};

// A sample, and its slopes per pixel.
template <typename V>
struct Interpolated {
  V value, slope_y, slope_x;
};

// A NaN fraction makes all three NaN.
template <typename V>
MYLIB_HOST_DEVICE Interpolated<V> interpolate(const Corners<V>& corners, V down, V right) {
  const V up = V(1) - down, left = V(1) - right;
  const V top = corners.at[0] * left + corners.at[1] * right, bottom = corners.at[2] * left + corners.at[3] * right;
  const V slope_x = (corners.at[1] - corners.at[0]) * up + (corners.at[3] - corners.at[2]) * down;
  return {top * up + bottom * down, bottom - top + V(0) * down, slope_x + V(0) * right};
}

// The same in half the operations, with other rounding, for fractions that are both NaN or neither, as a Cell's are.
template <typename V>
MYLIB_HOST_DEVICE Interpolated<V> interpolate_by_steps(const Corners<V>& corners, V down, V right) {
  const V top_slope = corners.at[1] - corners.at[0], bottom_slope = corners.at[3] - corners.at[2];
  const V top = corners.at[0] + right * top_slope, slope_y = corners.at[2] + right * bottom_slope - top;
  return {top + down * slope_y, slope_y, top_slope + down * (bottom_slope - top_slope)};
}

}  // namespace mylib::bilinear
