// Whether one shape suppresses another, and the shapes that there are.
#pragma once

#include "common/box_iou.h"
#include "common/rotated_iou.h"
#include "cuda/nms/nms.h"

namespace mylib::cuda {

template <typename Shape>
struct alignas(16) Item {
  Shape shape;
  int64_t label;
};

template <typename Shape>
using ThresholdFor = std::conditional_t<std::is_same_v<Shape, Box<float>>, float, double>;

template <typename T>
__device__ bool overlap(const Box<T>& a, const Box<T>& b, T threshold, bool /*boxes_are_double*/) {
  const bool meet = a.x1 < b.x2 && b.x1 < a.x2 && a.y1 < b.y2 && b.y1 < a.y2;
  return (meet || threshold < 0) && box_iou(a, b) > threshold;
}

__device__ inline bool overlap(const RotatedBox& a, const RotatedBox& b, double threshold, bool boxes_are_double) {
  return rounded_iou(rotated_iou(a, b), boxes_are_double) > threshold;
}

template <typename Function>
auto with_shape(ShapeKind kind, Function function) {
  if (kind == ShapeKind::kRotatedBox) return function(RotatedBox{});
  return kind == ShapeKind::kDoubleBox ? function(Box<double>{}) : function(Box<float>{});
}

}  // namespace mylib::cuda
