// Axis-aligned boxes and the order of scores: the two things that decide which indices NMS returns.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "common/numeric.h"

namespace mylib {

template <typename T>
struct Box {
  T x1, y1, x2, y2;

  MYLIB_HOST_DEVICE T width() const { return x2 - x1; }
  MYLIB_HOST_DEVICE T height() const { return y2 - y1; }
};

template <typename T>
MYLIB_HOST_DEVICE T area_of(const Box<T>& box) {
  return box.width() * box.height();
}

// What an intersection is divided by: the union, the first's area or the smaller area.
enum class OverlapMode { kUnion, kFirst, kSmaller };

// False for a NaN, infinite, inverted or zero-area box, whose IoU with any box is 0 or NaN.
template <typename T>
MYLIB_HOST_DEVICE bool is_proper(const Box<T>& box) {
  const T area = area_of(box);
  return box.width() > 0 && area > 0 && area < static_cast<T>(INFINITY);
}

template <typename V>
MYLIB_HOST_DEVICE V shared_area(const Box<V>& a, const Box<V>& b) {
  const V width = lesser(a.x2, b.x2) - greater(a.x1, b.x1), height = lesser(a.y2, b.y2) - greater(a.y1, b.y1);
  return at_least_zero(width) * at_least_zero(height);
}

// Every step rounds to V (the build fuses no multiply-add), so that all devices and instruction sets agree on an IoU at
// the threshold.
template <typename V>
MYLIB_HOST_DEVICE V iou_from(V shared, V first_area, V second_area) {
  return shared / (first_area + second_area - shared);
}

template <typename V>
MYLIB_HOST_DEVICE V box_iou(const Box<V>& a, const Box<V>& b) {
  return iou_from(shared_area(a, b), area_of(a), area_of(b));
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
