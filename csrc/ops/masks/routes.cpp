#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <array>
#include <vector>

#include "mylib/mask_routes.h"
#include "ops/base/dispatch.h"
#include "ops/masks/route_checks.h"

namespace mylib::ops {

using at::Tensor;
using Sizes = c10::SymIntArrayRef;
using OptionalSizes = at::OptionalSymIntArrayRef;
using Threshold = std::optional<double>;

Tensor resize_masks(const Tensor& logits, Sizes size, Threshold threshold, OptionalSizes via, OptionalSizes crop) {
  static const auto op = find_operator<decltype(resize_masks)>("mylib::resize_masks");
  return op.call(logits, size, threshold, via, crop);
}

Tensor assemble_masks(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes, Sizes size,
                      Threshold threshold, OptionalSizes via, OptionalSizes crop) {
  static const auto op = find_operator<decltype(assemble_masks)>("mylib::assemble_masks");
  return op.call(prototypes, coefficients, boxes, size, threshold, via, crop);
}

Tensor mask_stability(const Tensor& logits, Sizes size, double threshold, double offset, OptionalSizes via,
                      OptionalSizes crop) {
  static const auto op = find_operator<decltype(mask_stability)>("mylib::mask_stability");
  return op.call(logits, size, threshold, offset, via, crop);
}

Tensor resize_argmax(const Tensor& scores, Sizes size, OptionalSizes via, OptionalSizes crop) {
  static const auto op = find_operator<decltype(resize_argmax)>("mylib::resize_argmax");
  return op.call(scores, size, via, crop);
}

Tensor paste_masks(const Tensor& masks, const Tensor& boxes, Sizes size, Threshold threshold, bool aligned) {
  static const auto op = find_operator<decltype(paste_masks)>("mylib::paste_masks");
  return op.call(masks, boxes, size, threshold, aligned);
}

Tensor assembled_mask_loss(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes,
                           const Tensor& targets) {
  static const auto op = find_operator<decltype(assembled_mask_loss)>("mylib::assembled_mask_loss");
  return op.call(prototypes, coefficients, boxes, targets);
}

namespace {

Tensor meta(const checks::RouteResult& result) {
  return at::empty_symint(result.shape, at::device(result.device).dtype(result.dtype));
}

template <size_t kCount>
std::vector<Tensor> meta_gradients(const checks::RouteResult& result, const Tensor& grad,
                                   const std::array<Tensor, kCount>& arguments, std::array<bool, kCount> needed) {
  result.check_grad(grad);
  std::vector<Tensor> gradients;
  for (size_t i = 0; i < kCount; ++i) {
    if (needed[i]) gradients.push_back(at::empty_symint(arguments[i].sym_sizes(), arguments[i].options()));
  }
  return gradients;
}

Tensor resize_meta(const Tensor& logits, Sizes size, Threshold threshold, OptionalSizes via, OptionalSizes crop) {
  return meta(checks::resize_masks(logits, {size, via, crop}, threshold));
}

std::vector<Tensor> resize_backward_meta(const Tensor& grad, const Tensor& logits, Sizes size, Threshold threshold,
                                         OptionalSizes via, OptionalSizes crop, std::array<bool, 1> needed) {
  return meta_gradients(checks::resize_masks(logits, {size, via, crop}, threshold), grad, {logits}, needed);
}

Tensor assemble_meta(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes, Sizes size,
                     Threshold threshold, OptionalSizes via, OptionalSizes crop) {
  return meta(checks::assemble_masks(prototypes, coefficients, boxes, {size, via, crop}, threshold));
}

std::vector<Tensor> assemble_backward_meta(const Tensor& grad, const Tensor& prototypes, const Tensor& coefficients,
                                           const Tensor& boxes, Sizes size, Threshold threshold, OptionalSizes via,
                                           OptionalSizes crop, std::array<bool, 2> needed) {
  return meta_gradients(checks::assemble_masks(prototypes, coefficients, boxes, {size, via, crop}, threshold), grad,
                        {prototypes, coefficients}, needed);
}

Tensor stability_meta(const Tensor& logits, Sizes size, double, double, OptionalSizes via, OptionalSizes crop) {
  return meta(checks::mask_stability(logits, {size, via, crop}));
}

Tensor argmax_meta(const Tensor& scores, Sizes size, OptionalSizes via, OptionalSizes crop) {
  return meta(checks::resize_argmax(scores, {size, via, crop}));
}

Tensor paste_meta(const Tensor& masks, const Tensor& boxes, Sizes size, Threshold threshold, bool) {
  return meta(checks::paste_masks(masks, boxes, size, threshold));
}

std::vector<Tensor> paste_backward_meta(const Tensor& grad, const Tensor& masks, const Tensor& boxes, Sizes size,
                                        Threshold threshold, bool, std::array<bool, 1> needed) {
  return meta_gradients(checks::paste_masks(masks, boxes, size, threshold), grad, {masks}, needed);
}

Tensor loss_meta(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes, const Tensor& targets) {
  return meta(checks::assembled_mask_loss(prototypes, coefficients, boxes, targets));
}

std::vector<Tensor> loss_backward_meta(const Tensor& grad, const Tensor& prototypes, const Tensor& coefficients,
                                       const Tensor& boxes, const Tensor& targets, std::array<bool, 2> needed) {
  return meta_gradients(checks::assembled_mask_loss(prototypes, coefficients, boxes, targets), grad,
                        {prototypes, coefficients}, needed);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  for (const char* schema : {
           "resize_masks(Tensor logits, SymInt[] size, float? threshold=0.0, SymInt[]? via=None, SymInt[]? crop=None) "
           "-> Tensor",
           "_resize_masks_backward(Tensor grad, Tensor logits, SymInt[] size, float? threshold, SymInt[]? via, "
           "SymInt[]? crop, bool[1] needed) -> Tensor[]",
           "assemble_masks(Tensor prototypes, Tensor coefficients, Tensor boxes, SymInt[] size, float? threshold=0.0, "
           "SymInt[]? via=None, SymInt[]? crop=None) -> Tensor",
           "_assemble_masks_backward(Tensor grad, Tensor prototypes, Tensor coefficients, Tensor boxes, SymInt[] size, "
           "float? threshold, SymInt[]? via, SymInt[]? crop, bool[2] needed) -> Tensor[]",
           "mask_stability(Tensor logits, SymInt[] size, float threshold=0.0, float offset=1.0, SymInt[]? via=None, "
           "SymInt[]? crop=None) -> Tensor",
           "resize_argmax(Tensor scores, SymInt[] size, SymInt[]? via=None, SymInt[]? crop=None) -> Tensor",
           "paste_masks(Tensor masks, Tensor boxes, SymInt[] size, float? threshold=0.5, bool aligned=True) -> Tensor",
           "_paste_masks_backward(Tensor grad, Tensor masks, Tensor boxes, SymInt[] size, float? threshold, "
           "bool aligned, bool[1] needed) -> Tensor[]",
           "assembled_mask_loss(Tensor prototypes, Tensor coefficients, Tensor boxes, Tensor targets) -> Tensor",
           "_assembled_mask_loss_backward(Tensor grad, Tensor prototypes, Tensor coefficients, Tensor boxes, "
           "Tensor targets, bool[2] needed) -> Tensor[]",
       }) {
    m.def(schema, {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  m.impl("resize_masks", TORCH_FN(resize_meta));
  m.impl("_resize_masks_backward", TORCH_FN(resize_backward_meta));
  m.impl("assemble_masks", TORCH_FN(assemble_meta));
  m.impl("_assemble_masks_backward", TORCH_FN(assemble_backward_meta));
  m.impl("mask_stability", TORCH_FN(stability_meta));
  m.impl("resize_argmax", TORCH_FN(argmax_meta));
  m.impl("paste_masks", TORCH_FN(paste_meta));
  m.impl("_paste_masks_backward", TORCH_FN(paste_backward_meta));
  m.impl("assembled_mask_loss", TORCH_FN(loss_meta));
  m.impl("_assembled_mask_loss_backward", TORCH_FN(loss_backward_meta));
}

}  // namespace mylib::ops
