// Where a sample of deformable attention falls on its level.
#pragma once

#include <cstdint>

#include "common/host_device.h"

namespace mylib {

// The most pixels in all levels together, so that a pixel's number and coordinates fit 32 bits.
constexpr int64_t kMaxAttentionPixels = int64_t{1} << 30;

struct AttentionSizes {
  int64_t batch, pixels, heads, depth, queries, levels, points;

  MYLIB_HOST_DEVICE int64_t samples() const { return levels * points; }  // of one query and head
};

// A tensor [B, rows, heads, D] whose last dimension is dense. Strides count elements.
struct HeadRows {
  void* data;
  int64_t batch_stride, row_stride, head_stride;

  template <typename T>
  MYLIB_HOST_DEVICE T* row(int64_t image, int64_t index, int64_t head) const {
    return static_cast<T*>(data) + image * batch_stride + index * row_stride + head * head_stride;
  }
};

struct AttentionLevel {
  int32_t height, width, first_pixel;
};

// The 2×2 pixels around a location, which may lie partly or wholly outside the level. It has no branches, so that
// loops over samples vectorise.
template <typename T>
struct AttentionCell {
  int32_t left, top;
  T right_share, bottom_share;  // both NaN if a coordinate is; the cell is then outside

  MYLIB_HOST_DEVICE AttentionCell(T x, T y, int32_t width, int32_t height) {
    const T nan_or_zero = (x != x ? x : T(0)) + (y != y ? y : T(0));
    right_share = split(x, width, left) + nan_or_zero;
    bottom_share = split(y, height, top) + nan_or_zero;
  }

  // Corners are numbered 2 × row + column.
  MYLIB_HOST_DEVICE bool has_corner(int corner, int32_t width, int32_t height) const {
    return (static_cast<uint32_t>(left + corner % 2) < static_cast<uint32_t>(width)) &
           (static_cast<uint32_t>(top + corner / 2) < static_cast<uint32_t>(height));
  }

  MYLIB_HOST_DEVICE T corner_weight(int corner, T attention) const {
    return attention * (corner / 2 ? bottom_share : 1 - bottom_share) * (corner % 2 ? right_share : 1 - right_share);
  }

 private:
  MYLIB_HOST_DEVICE static T split(T location, int32_t size, int32_t& whole) {
    const T extent = static_cast<T>(size), lowest = -extent - 1;
    T position = location * extent - T(0.5);
    position = position > lowest ? position : lowest;  // NaN too
    position = position < extent + 1 ? position : extent + 1;
    whole = static_cast<int32_t>(position);
    whole -= position < static_cast<T>(whole);
    return position - static_cast<T>(whole);
  }
};

// A bilinear sample, and its slopes per pixel, from the values at its four corners. V is T or a vector of it.
template <typename V>
struct SampleWithSlopes {
  V value, along_x, along_y;

  MYLIB_HOST_DEVICE SampleWithSlopes(const V (&corners)[4], V right_share, V bottom_share) {
    const V top_slope = corners[1] - corners[0], bottom_slope = corners[3] - corners[2];
    const V top = corners[0] + right_share * top_slope;
    along_x = top_slope + bottom_share * (bottom_slope - top_slope);
    along_y = corners[2] + right_share * bottom_slope - top;
    value = top + bottom_share * along_y;
  }
};

}  // namespace mylib
