// Whether one shape suppresses another, and the shapes that there are.
#pragma once

#include "common/rotated_iou.h"
#include "common/suppression.h"
#include "cuda/nms/nms.h"

namespace mylib::cuda {

template <typename Shape>
struct alignas(16) Item {
  Shape shape;
  int64_t label;
};

// A box in float that meets the core of every shape that can suppress its own: four comparisons rule out most pairs.
struct alignas(16) Core {
  Box<float> box;

  template <typename T>
  static __device__ Core from(const Box<T>& box) {
    return {{float(box.x1), float(box.y1), float(box.x2), float(box.y2)}};
  }
  static __device__ Core everywhere() { return {{-INFINITY, -INFINITY, INFINITY, INFINITY}}; }
  static __device__ Core nowhere() { return {{NAN, NAN, NAN, NAN}}; }
};

template <typename Shape>
class OverlapTest;

template <typename T>
class OverlapTest<Box<T>> {
 public:
  explicit OverlapTest(const NmsLists& lists)
      : threshold_(iou_threshold_as<T>(lists.iou_threshold)),
        mode_(lists.mode),
        reach_(lists.iou_threshold, lists.mode, false) {}

  __device__ Core core(const Box<T>& box) const {
    return threshold_ < 0 ? Core::everywhere() : Core::from(reach_.core(box, area_of(box)));
  }

  __device__ bool operator()(const Box<T>& kept, const Box<T>& box) const {
    if (!(threshold_ < 0 || boxes_meet(kept, box))) return false;
    const T kept_area = area_in_nms(kept, threshold_ < 0), area = area_in_nms(box, threshold_ < 0);
    return area == area && overlap_from(shared_area(kept, box), kept_area, area, mode_) > threshold_;
  }

 private:
  T threshold_;
  OverlapMode mode_;
  Reach<T> reach_;
};

template <>
class OverlapTest<RotatedBox> {
 public:
  explicit OverlapTest(const NmsLists& lists)
      : threshold_(lists.iou_threshold), mode_(lists.mode), boxes_are_double_(lists.boxes_are_double) {}

  __device__ Core core(const RotatedBox& box) const {
    return threshold_ < 0 ? Core::everywhere() : Core::from(envelope_of(box));
  }

  __device__ bool operator()(const RotatedBox& kept, const RotatedBox& box) const {
    return rounded_iou(rotated_iou(kept, box, mode_), boxes_are_double_) > threshold_;
  }

 private:
  double threshold_;
  OverlapMode mode_;
  bool boxes_are_double_;
};

template <typename Function>
auto with_shape(ShapeKind kind, Function function) {
  if (kind == ShapeKind::kRotatedBox) return function(RotatedBox{});
  return kind == ShapeKind::kDoubleBox ? function(Box<double>{}) : function(Box<float>{});
}

}  // namespace mylib::cuda
