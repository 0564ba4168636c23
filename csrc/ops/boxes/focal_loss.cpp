#include "ops/boxes/focal_loss.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "mylib/box_losses.h"
#include "ops/base/arguments.h"
#include "ops/base/dispatch.h"

namespace mylib {
namespace {

constexpr const char* kOp = "sigmoid_focal_loss";

template <typename Option>
at::Tensor forward_meta(const at::Tensor& inputs, const at::Tensor& targets, Option alpha, Option gamma,
                        std::string_view reduction) {
  const FocalCall call(inputs, targets, alpha, gamma, reduction);
  return call.is_reduced() ? inputs.new_empty({}, call.compute_type()) : at::empty_like(targets, call.loss_type);
}

template <typename Option, size_t kVariables>
std::vector<at::Tensor> backward_meta(const at::Tensor& grad, const at::Tensor& inputs, const at::Tensor& targets,
                                      Option alpha, Option gamma, std::string_view reduction,
                                      std::array<bool, kVariables> needed) {
  const FocalCall call(inputs, targets, alpha, gamma, reduction);
  call.check_upstream(grad);
  std::vector<at::Tensor> found;
  for (size_t i = 0; i < kVariables; ++i) {
    if (!needed[i]) continue;
    const at::Tensor& variable = call.variable(kFocalGradients[i]);
    found.push_back(is_of_option(kFocalGradients[i]) ? variable.new_empty_symint(variable.sym_sizes())
                                                     : at::empty_like(targets, variable.scalar_type()));
  }
  return found;
}

// As in torch, a scalar on the CPU may meet tensors of any device.
void check_option(const char* name, const at::Tensor& option, const at::Tensor& inputs) {
  checks::check_coordinates(kOp, name, option);
  if (option.dim() > 0 || !option.is_cpu()) checks::check_same_device(kOp, name, option, "inputs", inputs);
  bool fits = option.dim() <= inputs.dim();
  for (int64_t dim = -1; fits && dim >= -option.dim(); --dim) {
    const c10::SymInt size = option.sym_size(dim);
    fits = size.sym_eq(1).sym_or(size.sym_eq(inputs.sym_size(dim))).expect_true(__FILE__, __LINE__);
  }
  TORCH_CHECK_VALUE(fits, kOp, ": ", name, " must broadcast to the shape of inputs, ", inputs.sym_sizes(), ", got ",
                    option.sym_sizes());
}

}  // namespace

FocalCall::FocalCall(const at::Tensor& inputs, const at::Tensor& targets, double alpha, double gamma,
                     std::string_view reduction)
    : inputs(inputs),
      targets(targets),
      options(focal_options(alpha, gamma)),
      reduction(parse_reduction(kOp, reduction)) {
  checks::check_floating(kOp, "inputs", inputs);
  if (targets.scalar_type() != at::kBool) checks::check_coordinates(kOp, "targets", targets);
  checks::check_shape(kOp, "targets", targets, inputs.sym_sizes());
  checks::check_same_device(kOp, "targets", targets, "inputs", inputs);
  check_alpha(alpha);
  check_gamma(gamma);
  loss_type = c10::promoteTypes(inputs.scalar_type(), targets.scalar_type());
}

FocalCall::FocalCall(const at::Tensor& inputs, const at::Tensor& targets, const at::Tensor& alpha,
                     const at::Tensor& gamma, std::string_view reduction)
    : FocalCall(inputs, targets, 0.0, 0.0, reduction) {
  check_option("alpha", alpha, inputs);
  check_option("gamma", gamma, inputs);
  this->alpha = alpha, this->gamma = gamma;
}

void FocalCall::check_alpha(double alpha) {
  TORCH_CHECK_VALUE(is_focal_alpha(alpha), kOp, ": alpha must be from 0 to 1, or -1, got ", alpha);
}

void FocalCall::check_gamma(double gamma) {
  TORCH_CHECK_VALUE(std::isfinite(gamma), kOp, ": gamma must be finite, got ", gamma);
}

const at::Tensor& FocalCall::variable(FocalPart part) const {
  if (is_of_option(part)) return part == FocalPart::kAlphaGradient ? alpha : gamma;
  return part == FocalPart::kLogitGradient ? inputs : targets;
}

void FocalCall::check_upstream(const at::Tensor& grad) const {
  checks::check_shape(kOp, "grad", grad, is_reduced() ? c10::SymIntArrayRef() : inputs.sym_sizes());
  checks::check_floating(kOp, "grad", grad);
  checks::check_same_device(kOp, "grad", grad, "inputs", inputs);
}

FocalLayout::FocalLayout(const FocalCall& call) : call_(call), strides_(call.targets.strides()) {
  if (call.targets.is_non_overlapping_and_dense()) return;
  const std::vector<int64_t> dense = at::infer_dense_strides(call.targets.sizes(), call.targets.strides());
  strides_.assign(dense.begin(), dense.end());
}

at::Tensor FocalLayout::readable(const at::Tensor& tensor) const {
  const bool keeps_dtype = c10::isReducedFloatingType(tensor.scalar_type()) && call_.compute_type() == at::kFloat;
  const at::ScalarType dtype = keeps_dtype ? tensor.scalar_type() : call_.compute_type();
  bool in_order = true;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim)
    in_order &= tensor.size(dim) == 1 || tensor.stride(dim) == strides_[dim];
  return in_order ? tensor.to(dtype) : tensor.new_empty_strided(tensor.sizes(), strides_, dtype).copy_(tensor);
}

FocalLayout::Repeating FocalLayout::repeating(const at::Tensor& option, at::ScalarType dtype) const {
  if (option.numel() == 1 || call_.inputs.numel() == 0) return {option.to(dtype).contiguous(), 1};
  at::DimVector order(strides_.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return strides_[a] > strides_[b]; });
  // The slowest and the fastest dimensions are dropped for as long as the option is the same along them.
  at::Tensor values = option.expand(call_.inputs.sizes()).permute(order);
  const auto is_constant = [&](int64_t dim) { return values.dim() && (values.size(dim) == 1 || !values.stride(dim)); };
  int64_t run = 1;
  while (is_constant(0)) values = values.select(0, 0);
  while (is_constant(-1)) run *= values.size(-1), values = values.select(-1, 0);
  return {values.new_empty(values.sizes(), dtype).copy_(values), run};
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
  // The Python function calls this one when an option is a tensor.
  m.def("_broadcast_focal_loss(Tensor inputs, Tensor targets, Tensor alpha, Tensor gamma, str reduction) -> Tensor",
        {at::Tag::pt2_compliant_tag});
  m.def(
      "_broadcast_focal_loss_backward(Tensor grad, Tensor inputs, Tensor targets, Tensor alpha, Tensor gamma, "
      "str reduction, bool[4] needed) -> Tensor[]",
      {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("sigmoid_focal_loss", &forward_meta<double>);
  m.impl("_sigmoid_focal_loss_backward", &backward_meta<double, 2>);
  m.impl("_broadcast_focal_loss", &forward_meta<const at::Tensor&>);
  m.impl("_broadcast_focal_loss_backward", &backward_meta<const at::Tensor&, 4>);
}

}  // namespace mylib
