#include "ops/boxes/focal_loss.h"

#include <torch/library.h>

#include <cmath>

#include "mylib/box_losses.h"
#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"

namespace mylib {
namespace {

constexpr const char* kOp = "sigmoid_focal_loss";

at::Tensor focal_loss_meta(const at::Tensor& inputs, const at::Tensor& targets, double alpha, double gamma,
                           std::string_view reduction) {
  const FocalCall call(inputs, targets, alpha, gamma, reduction);
  if (call.is_reduced()) return inputs.new_empty({}, call.compute_type());
  return inputs.new_empty_symint(inputs.sym_sizes(), call.loss_type);
}

std::vector<at::Tensor> backward_meta(const at::Tensor& grad, const at::Tensor& inputs, const at::Tensor& targets,
                                      double alpha, double gamma, std::string_view reduction,
                                      std::array<bool, 2> needed) {
  FocalCall(inputs, targets, alpha, gamma, reduction).check_upstream(grad);
  std::vector<at::Tensor> found;
  if (needed[0]) found.push_back(inputs.new_empty_symint(inputs.sym_sizes()));
  if (needed[1]) found.push_back(targets.new_empty_symint(targets.sym_sizes()));
  return found;
}

}  // namespace

FocalCall::FocalCall(const at::Tensor& inputs, const at::Tensor& targets, double alpha, double gamma,
                     std::string_view reduction)
    : inputs(inputs),
      targets(targets),
      options{alpha < 0 ? 1 : alpha, alpha < 0 ? 1 : 1 - alpha, gamma},
      reduction(parse_reduction(kOp, reduction)) {
  checks::check_floating(kOp, "inputs", inputs);
  if (targets.scalar_type() != at::kBool) checks::check_coordinates(kOp, "targets", targets);
  checks::check_shape(kOp, "targets", targets, inputs.sym_sizes());
  checks::check_same_device(kOp, "targets", targets, "inputs", inputs);
  TORCH_CHECK_VALUE((alpha >= 0 && alpha <= 1) || alpha == -1, kOp, ": alpha must be from 0 to 1, or -1, got ", alpha);
  TORCH_CHECK_VALUE(std::isfinite(gamma), kOp, ": gamma must be finite, got ", gamma);
  loss_type = c10::promoteTypes(inputs.scalar_type(), targets.scalar_type());
}

at::Tensor FocalCall::readable(const at::Tensor& tensor) const {
  const bool read_in_place = c10::isReducedFloatingType(tensor.scalar_type()) && compute_type() == at::kFloat;
  return (read_in_place ? tensor : tensor.to(compute_type())).contiguous();
}

void FocalCall::check_upstream(const at::Tensor& grad) const {
  checks::check_shape(kOp, "grad", grad, is_reduced() ? c10::SymIntArrayRef() : inputs.sym_sizes());
  checks::check_floating(kOp, "grad", grad);
  checks::check_same_device(kOp, "grad", grad, "inputs", inputs);
}

at::Tensor ops::sigmoid_focal_loss(const at::Tensor& inputs, const at::Tensor& targets, double alpha, double gamma,
                                   std::string_view reduction) {
  static const auto op = find_operator<decltype(sigmoid_focal_loss)>("mylib::sigmoid_focal_loss");
  return op.call(inputs, targets, alpha, gamma, reduction);
}

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  m.def(
      "sigmoid_focal_loss(Tensor inputs, Tensor targets, float alpha=0.25, float gamma=2.0, str reduction='none') "
      "-> Tensor",
      {at::Tag::pt2_compliant_tag});
  m.def(
      "_sigmoid_focal_loss_backward(Tensor grad, Tensor inputs, Tensor targets, float alpha, float gamma, "
      "str reduction, bool[2] needed) -> Tensor[]",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("sigmoid_focal_loss", TORCH_FN(focal_loss_meta));
  m.impl("_sigmoid_focal_loss_backward", TORCH_FN(backward_meta));
}

}  // namespace mylib
