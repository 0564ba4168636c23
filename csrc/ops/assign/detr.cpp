#include "mylib/detr.h"

#include <torch/library.h>

#include <array>
#include <vector>

#include "ops/assign/detr_call.h"
#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"

namespace mylib {
namespace {

// Options are multiplied in float32, where a larger one would overflow.
constexpr double kLargestOption = 1e6;

void check_range(const char* op, const char* name, double value, double least, double most = kLargestOption) {
  TORCH_CHECK_VALUE(value >= least && value <= most, op, ": ", name, " must be from ", least, " to ", most, ", got ",
                    value);
}

at::Tensor cost_meta(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                     const at::Tensor& labels, const std::optional<at::Tensor>& counts, std::string_view class_cost,
                     double class_weight, double l1_weight, double giou_weight, double alpha, double gamma,
                     double eps) {
  const DetrCostCall call(logits, boxes, truth, labels, counts, class_cost, class_weight, l1_weight, giou_weight, alpha,
                          gamma, eps);
  return logits.new_empty_symint({logits.sym_size(0), logits.sym_size(1), logits.sym_size(2), truth.sym_size(1)},
                                 call.compute_type);
}

at::Tensor losses_meta(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                       const at::Tensor& labels, const at::Tensor& matches, std::string_view class_loss, double alpha,
                       double gamma, bool detach_focus, double background_weight, double eps) {
  const DetrLossCall call(logits, boxes, truth, labels, matches, class_loss, alpha, gamma, detach_focus,
                          background_weight, eps);
  return logits.new_empty_symint({logits.sym_size(0), int64_t{kDetrTerms}}, call.compute_type);
}

std::vector<at::Tensor> backward_meta(const at::Tensor& grad, const at::Tensor& logits, const at::Tensor& boxes,
                                      const at::Tensor& truth, const at::Tensor& labels, const at::Tensor& matches,
                                      std::string_view class_loss, double alpha, double gamma, bool detach_focus,
                                      double background_weight, double eps, std::array<bool, 2> needed) {
  DetrLossCall(logits, boxes, truth, labels, matches, class_loss, alpha, gamma, detach_focus, background_weight, eps)
      .check_upstream(grad);
  std::vector<at::Tensor> found;
  if (needed[0]) found.push_back(logits.new_empty_symint(logits.sym_sizes()));
  if (needed[1]) found.push_back(boxes.new_empty_symint(boxes.sym_sizes()));
  return found;
}

}  // namespace

DetrCall::DetrCall(const char* op, const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                   const at::Tensor& labels)
    : op(op), logits(logits), boxes(boxes), truth(truth), labels(labels), compute_type(at::kFloat) {
  using namespace checks;
  check_rank(op, "logits", logits, 4, "[L, B, Q, C]");
  check_rank(op, "truth", truth, 3, "[B, T, 4]");
  MYLIB_CHECK_SIZES(logits.sym_size(3).sym_ge(1), op, ": logits must have a class, got shape ", logits.sym_sizes());
  const c10::SymInt images = logits.sym_size(1), objects = truth.sym_size(1);
  check_shape(op, "boxes", boxes, {logits.sym_size(0), images, logits.sym_size(2), 4});
  check_shape(op, "truth", truth, {images, objects, 4});
  for (const auto& [name, tensor] : {std::pair{"logits", &logits}, {"boxes", &boxes}, {"truth", &truth}}) {
    check_floating(op, name, *tensor);
    check_same_device(op, name, *tensor, "logits", logits);
    if (tensor->scalar_type() == at::kDouble) compute_type = at::kDouble;
  }
  check_indices("labels", labels, {images, objects});
}

void DetrCall::check_indices(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape) const {
  checks::check_shape(op, name, tensor, shape);
  TORCH_CHECK_TYPE(c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false), op, ": ", name,
                   " must be of an integer type, got ", tensor.scalar_type());
  checks::check_same_device(op, name, tensor, "logits", logits);
}

void DetrCall::make_dense() {
  logits = (compute_type == at::kDouble ? logits.to(compute_type) : logits).contiguous();
  boxes = boxes.to(compute_type).contiguous();
  truth = truth.to(compute_type).contiguous();
  labels = labels.to(at::kLong).contiguous();
}

DetrCostCall::DetrCostCall(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                           const at::Tensor& labels, const std::optional<at::Tensor>& counts,
                           std::string_view class_cost, double class_weight, double l1_weight, double giou_weight,
                           double alpha, double gamma, double eps)
    : DetrCall("detr_matching_cost", logits, boxes, truth, labels),
      options{class_cost == "softmax", class_weight, l1_weight, giou_weight, alpha, gamma, eps} {
  if (counts) check_indices("counts", *counts, {logits.sym_size(1)});
  TORCH_CHECK_VALUE(options.softmax || class_cost == "focal", op, ": class_cost must be 'focal' or 'softmax', got '",
                    class_cost, "'");
  check_range(op, "class_weight", class_weight, 0);
  check_range(op, "l1_weight", l1_weight, 0);
  check_range(op, "giou_weight", giou_weight, 0);
  check_range(op, "alpha", alpha, 0, 1);
  check_range(op, "gamma", gamma, 0, 100);
  check_range(op, "eps", eps, 0, 1);
}

DetrLossCall::DetrLossCall(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                           const at::Tensor& labels, const at::Tensor& matches, std::string_view class_loss,
                           double alpha, double gamma, bool detach_focus, double background_weight, double eps)
    : DetrCall("detr_losses", logits, boxes, truth, labels),
      options{ClassLoss::kFocal, alpha, 1 - alpha, gamma, detach_focus, background_weight, eps} {
  check_indices("matches", matches, {logits.sym_size(0), logits.sym_size(1), truth.sym_size(1)});
  if (class_loss == "varifocal") {
    options.kind = ClassLoss::kVarifocal, options.negative_weight = alpha;
  } else if (class_loss == "cross_entropy") {
    options.kind = ClassLoss::kCrossEntropy;
  } else {
    TORCH_CHECK_VALUE(class_loss == "focal", op, ": class_loss must be 'focal', 'varifocal' or 'cross_entropy', got '",
                      class_loss, "'");
  }
  if (options.kind == ClassLoss::kFocal && alpha == -1) {
    options.positive_weight = options.negative_weight = 1;
  } else {
    check_range(op, "alpha", alpha, 0, 1);
  }
  check_range(op, "gamma", gamma, 0, 100);
  check_range(op, "background_weight", background_weight, 0);
  check_range(op, "eps", eps, 0, 1);
}

void DetrLossCall::check_upstream(const at::Tensor& grad) const {
  checks::check_shape(op, "grad", grad, {logits.sym_size(0), int64_t{kDetrTerms}});
  checks::check_floating(op, "grad", grad);
  checks::check_same_device(op, "grad", grad, "logits", logits);
}

at::Tensor ops::detr_matching_cost(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                                   const at::Tensor& labels, const std::optional<at::Tensor>& counts,
                                   std::string_view class_cost, double class_weight, double l1_weight,
                                   double giou_weight, double alpha, double gamma, double eps) {
  static const auto op = find_operator<decltype(detr_matching_cost)>("mylib::detr_matching_cost");
  return op.call(logits, boxes, truth, labels, counts, class_cost, class_weight, l1_weight, giou_weight, alpha, gamma,
                 eps);
}

at::Tensor ops::detr_losses(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                            const at::Tensor& labels, const at::Tensor& matches, std::string_view class_loss,
                            double alpha, double gamma, bool detach_focus, double background_weight, double eps) {
  static const auto op = find_operator<decltype(detr_losses)>("mylib::detr_losses");
  return op.call(logits, boxes, truth, labels, matches, class_loss, alpha, gamma, detach_focus, background_weight, eps);
}

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "detr_matching_cost(Tensor logits, Tensor boxes, Tensor truth, Tensor labels, Tensor? counts=None, "
      "str class_cost='focal', float class_weight=1.0, float l1_weight=1.0, float giou_weight=1.0, float alpha=0.25, "
      "float gamma=2.0, float eps=0.0) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "detr_losses(Tensor logits, Tensor boxes, Tensor truth, Tensor labels, Tensor matches, str class_loss='focal', "
      "float alpha=0.25, float gamma=2.0, bool detach_focus=False, float background_weight=0.1, float eps=0.0) "
      "-> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_detr_losses_backward(Tensor grad, Tensor logits, Tensor boxes, Tensor truth, Tensor labels, Tensor matches, "
      "str class_loss, float alpha, float gamma, bool detach_focus, float background_weight, float eps, "
      "bool[2] needed) -> Tensor[]",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("detr_matching_cost", TORCH_FN(cost_meta));
  m.impl("detr_losses", TORCH_FN(losses_meta));
  m.impl("_detr_losses_backward", TORCH_FN(backward_meta));
}

}  // namespace mylib
