#include "mylib/dynamic_k_assign.h"

#include <torch/library.h>

#include <algorithm>

#include "ops/assign/dynamic_k_call.h"
#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"

namespace mylib {

at::ScalarType DynamicKCall::check() const {
  using namespace checks;
  constexpr const char* op = "dynamic_k_assign";
  check_rank(op, "scores", scores, 3, "[B, A, C]");
  check_floating(op, "scores", scores);
  check_rank(op, "truth", truth, 3, "[B, G, 4]");
  const c10::SymInt images = scores.sym_size(0), anchors = scores.sym_size(1), objects = truth.sym_size(1);
  MYLIB_CHECK_SIZES(scores.sym_size(2).sym_ge(1), op, ": scores must have a class, got shape ", scores.sym_sizes());

  bool wide = scores.scalar_type() == at::kDouble;
  const auto check_placed = [&](const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape) {
    check_shape(op, name, tensor, shape);
    check_same_device(op, name, tensor, "scores", scores);
  };
  const auto check_real = [&](const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape) {
    check_placed(name, tensor, shape);
    check_coordinates(op, name, tensor);
    wide |= tensor.scalar_type() == at::kDouble;
  };
  check_real("boxes", boxes, {images, anchors, 4});
  check_real("points", points, {anchors, 2});
  check_real("strides", strides, points.sym_sizes().slice(0, strides.dim() > 1 ? 2 : 1));
  check_real("truth", truth, {images, objects, 4});
  if (centres) check_real("centres", *centres, {images, objects, 2});
  check_placed("labels", labels, {images, objects});
  TORCH_CHECK_TYPE(c10::isIntegralType(labels.scalar_type(), /*includeBool=*/false), op,
                   ": labels must be of an integer type, got ", labels.scalar_type());
  if (valid) {
    check_placed("valid", *valid, {images, objects});
    TORCH_CHECK_TYPE(valid->scalar_type() == at::kBool, op, ": valid must be bool, got ", valid->scalar_type());
  }

  TORCH_CHECK_VALUE(rule == "simota" || rule == "rtmdet", op, ": rule must be 'simota' or 'rtmdet', got '", rule, "'");
  TORCH_CHECK_VALUE(topk >= 1, op, ": topk must be at least 1, got ", topk);
  for (const auto& [name, value] :
       {std::pair{"radius", radius}, {"iou_weight", iou_weight}, {"class_weight", class_weight}}) {
    TORCH_CHECK_VALUE(value >= 0 && value <= FLT_MAX, op, ": ", name, " must be finite and not negative, got ", value);
  }
  return wide ? at::kDouble : at::kFloat;
}

template <typename T>
DynamicK<T> DynamicKCall::for_kernels() {
  const auto readable = [](at::Tensor& tensor) {
    tensor = tensor.to(c10::CppTypeToScalarType<T>::value).contiguous();
    return tensor.const_data_ptr<T>();
  };
  if (strides.dim() == 1) strides = strides.unsqueeze(1).expand_as(points);
  labels = labels.to(at::kLong).contiguous();
  if (valid) valid = valid->contiguous();
  DynamicK<T> p{};
  p.images = scores.size(0), p.anchors = scores.size(1), p.classes = scores.size(2), p.objects = truth.size(1);
  p.scores = readable(scores), p.boxes = readable(boxes), p.points = readable(points), p.strides = readable(strides);
  p.truth = readable(truth), p.centres = centres ? readable(*centres) : nullptr;
  p.labels = labels.const_data_ptr<int64_t>(), p.valid = valid ? valid->const_data_ptr<bool>() : nullptr;
  p.soft = rule == "rtmdet", p.topk = std::min(topk, p.anchors);
  p.radius = static_cast<T>(radius), p.iou_weight = static_cast<T>(iou_weight),
  p.class_weight = static_cast<T>(class_weight);
  return p;
}

template DynamicK<float> DynamicKCall::for_kernels();
template DynamicK<double> DynamicKCall::for_kernels();

namespace ops {

std::tuple<at::Tensor, at::Tensor> dynamic_k_assign(const at::Tensor& scores, const at::Tensor& boxes,
                                                    const at::Tensor& points, const at::Tensor& strides,
                                                    const at::Tensor& truth, const at::Tensor& labels,
                                                    const std::optional<at::Tensor>& valid, std::string_view rule,
                                                    int64_t topk, double radius, double iou_weight, double class_weight,
                                                    const std::optional<at::Tensor>& centres) {
  static const auto op = find_operator<decltype(dynamic_k_assign)>("mylib::dynamic_k_assign");
  return op.call(scores, boxes, points, strides, truth, labels, valid, rule, topk, radius, iou_weight, class_weight,
                 centres);
}

namespace {

std::tuple<at::Tensor, at::Tensor> shapes(DynamicKCall& call, at::ScalarType dtype) {
  const c10::SymIntArrayRef sizes = call.scores.sym_sizes().slice(0, 2);
  return {call.scores.new_empty_symint(sizes, at::kLong), call.scores.new_empty_symint(sizes, dtype)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "dynamic_k_assign(Tensor scores, Tensor boxes, Tensor points, Tensor strides, Tensor truth, Tensor labels, "
      "Tensor? valid=None, str rule='simota', int topk=10, float radius=2.5, float iou_weight=3.0, "
      "float class_weight=1.0, Tensor? centres=None) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("dynamic_k_assign", &dynamic_k_kernel<shapes>);
}

}  // namespace ops
}  // namespace mylib
