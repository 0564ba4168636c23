// The C++ functions of the operators in pairs.h.
#include "mylib/box_losses.h"
#include "mylib/box_overlaps.h"
#include "ops/base/dispatch.h"

namespace mylib::ops {

at::Tensor box_iou(const at::Tensor& boxes1, const at::Tensor& boxes2, std::string_view fmt, bool paired,
                   std::string_view mode) {
  static const auto op = find_operator<decltype(box_iou)>("mylib::box_iou");
  return op.call(boxes1, boxes2, fmt, paired, mode);
}

at::Tensor generalized_box_iou(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired) {
  static const auto op = find_operator<decltype(generalized_box_iou)>("mylib::generalized_box_iou");
  return op.call(boxes1, boxes2, paired);
}

at::Tensor distance_box_iou(const at::Tensor& boxes1, const at::Tensor& boxes2, double eps, bool paired) {
  static const auto op = find_operator<decltype(distance_box_iou)>("mylib::distance_box_iou");
  return op.call(boxes1, boxes2, eps, paired);
}

at::Tensor complete_box_iou(const at::Tensor& boxes1, const at::Tensor& boxes2, double eps, bool paired) {
  static const auto op = find_operator<decltype(complete_box_iou)>("mylib::complete_box_iou");
  return op.call(boxes1, boxes2, eps, paired);
}

at::Tensor box_probiou(const at::Tensor& boxes1, const at::Tensor& boxes2, bool paired, double eps,
                       double variance_floor) {
  static const auto op = find_operator<decltype(box_probiou)>("mylib::box_probiou");
  return op.call(boxes1, boxes2, paired, eps, variance_floor);
}

at::Tensor generalized_box_iou_loss(const at::Tensor& boxes1, const at::Tensor& boxes2, std::string_view reduction,
                                    double eps) {
  static const auto op = find_operator<decltype(generalized_box_iou_loss)>("mylib::generalized_box_iou_loss");
  return op.call(boxes1, boxes2, reduction, eps);
}

at::Tensor distance_box_iou_loss(const at::Tensor& boxes1, const at::Tensor& boxes2, std::string_view reduction,
                                 double eps) {
  static const auto op = find_operator<decltype(distance_box_iou_loss)>("mylib::distance_box_iou_loss");
  return op.call(boxes1, boxes2, reduction, eps);
}

at::Tensor complete_box_iou_loss(const at::Tensor& boxes1, const at::Tensor& boxes2, std::string_view reduction,
                                 double eps) {
  static const auto op = find_operator<decltype(complete_box_iou_loss)>("mylib::complete_box_iou_loss");
  return op.call(boxes1, boxes2, reduction, eps);
}

at::Tensor box_iou_rotated_loss(const at::Tensor& boxes1, const at::Tensor& boxes2, std::string_view reduction) {
  static const auto op = find_operator<decltype(box_iou_rotated_loss)>("mylib::box_iou_rotated_loss");
  return op.call(boxes1, boxes2, reduction);
}

}  // namespace mylib::ops
