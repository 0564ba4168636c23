// Axis-aligned boxes and the order of scores: the two things that decide which indices NMS returns.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/host_device.h"

namespace mylib {

template <typename T>
struct Box {
  T x1, y1, x2, y2;

  MYLIB_HOST_DEVICE T width() const { return x2 - x1; }
  MYLIB_HOST_DEVICE T height() const { return y2 - y1; }
};

template <typename T>
MYLIB_HOST_DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
MYLIB_HOST_DEVICE T greater(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
MYLIB_HOST_DEVICE T area_of(const Box<T>& box) {
  return box.width() * box.height();
}

// False for a NaN, infinite, inverted or zero-area box, whose IoU with any box is 0 or NaN.
template <typename T>
MYLIB_HOST_DEVICE bool is_proper(const Box<T>& box) {
  const T area = area_of(box);
  return box.width() > 0 && area > 0 && area < static_cast<T>(INFINITY);
}

// Every step rounds to T (the build fuses no multiply-add), so that all devices and instruction sets agree on an IoU at
// the threshold.
template <typename T>
MYLIB_HOST_DEVICE T box_iou(const Box<T>& a, const Box<T>& b) {
  const T width = greater(T(0), lesser(a.x2, b.x2) - greater(a.x1, b.x1));
  const T height = greater(T(0), lesser(a.y2, b.y2) - greater(a.y1, b.y1));
  const T shared = width * height;
  return shared / (area_of(a) + area_of(b) - shared);
}

// The T that an IoU exceeds exactly when it exceeds the double `threshold`.
template <typename T>
T iou_threshold_as(double threshold) {
  const T nearest = static_cast<T>(lesser(greater(threshold, -1.0), 2.0));
  return nearest > threshold ? std::nextafter(nearest, T(-2)) : nearest;
}

template <typename Key, typename T>
MYLIB_HOST_DEVICE Key score_key_as(T score) {
  constexpr Key kSign = Key(1) << (8 * sizeof(Key) - 1);
  Key bits;
  memcpy(&bits, &score, sizeof(bits));
  const Key key = bits > kSign ? bits : ~bits & ~kSign;
  return score != score ? 0 : bits == kSign ? ~kSign : key;
}

// An integer that is smaller for a better score. NaN of either sign is best, and -0 ties with +0.
MYLIB_HOST_DEVICE uint32_t score_key(float score) {
  return score_key_as<uint32_t>(score);
}

MYLIB_HOST_DEVICE uint64_t score_key(double score) {
  return score_key_as<uint64_t>(score);
}

}  // namespace mylib
