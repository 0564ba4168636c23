#include "cpu/nms/kd_order.h"

#include <algorithm>
#include <cmath>

namespace mylib::cpu {
namespace {

template <typename T>
using Coordinate = T Box<T>::*;

// The coordinate in which a typical pair of boxes is furthest apart, in units of their own size.
template <typename T>
Coordinate<T> most_telling_coordinate(const IndexedBox<T>* boxes, int64_t count) {
  constexpr int64_t kMostPairs = 31;
  const int64_t pairs = count > 1024 ? kMostPairs : 7, step = count / 2 / pairs;
  const Coordinate<T> coordinates[] = {&Box<T>::x1, &Box<T>::y1, &Box<T>::x2, &Box<T>::y2};
  int best = 0;
  T best_distance = -1;
  for (int axis = 0; axis < 4; ++axis) {
    T distances[kMostPairs];
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const Box<T>&a = boxes[pair * step].box, &b = boxes[count / 2 + pair * step].box;
      const T size = axis % 2 ? std::max(a.height(), b.height()) : std::max(a.width(), b.width());
      distances[pair] = greater(T(0), std::abs(a.*coordinates[axis] - b.*coordinates[axis]) / size);
    }
    std::nth_element(distances, distances + pairs / 2, distances + pairs);
    if (distances[pairs / 2] > best_distance) best = axis, best_distance = distances[pairs / 2];
  }
  return coordinates[best];
}

}  // namespace

template <typename T>
void sort_into_kd_order(IndexedBox<T>* boxes, int64_t count, int64_t leaf_size) {
  if (count <= leaf_size) return;
  int64_t left = leaf_size;
  while (2 * left < count) left *= 2;
  const Coordinate<T> coordinate = most_telling_coordinate(boxes, count);
  std::nth_element(boxes, boxes + left, boxes + count,
                   [=](const auto& a, const auto& b) { return a.box.*coordinate < b.box.*coordinate; });
  sort_into_kd_order(boxes, left, leaf_size);
  sort_into_kd_order(boxes + left, count - left, leaf_size);
}

template void sort_into_kd_order(IndexedBox<float>*, int64_t, int64_t);
template void sort_into_kd_order(IndexedBox<double>*, int64_t, int64_t);

}  // namespace mylib::cpu
