#include "mylib/anchor_losses.h"

#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "ops/assign/anchor_loss_call.h"
#include "ops/base/dispatch.h"

namespace mylib::ops {

using at::Tensor;

Tensor anchor_class_loss(const Tensor& logits, const Tensor& labels, const Tensor& matches, const Tensor& weights,
                         const std::optional<Tensor>& class_weights) {
  static const auto op = find_operator<decltype(anchor_class_loss)>("mylib::anchor_class_loss");
  return op.call(logits, labels, matches, weights, class_weights);
}

Tensor anchor_box_loss(const Tensor& boxes, const Tensor& truth, const Tensor& matches, const Tensor& weights,
                       const std::optional<Tensor>& strides, double variance_floor) {
  static const auto op = find_operator<decltype(anchor_box_loss)>("mylib::anchor_box_loss");
  return op.call(boxes, truth, matches, weights, strides, variance_floor);
}

Tensor anchor_distribution_loss(const Tensor& logits, const Tensor& points, const Tensor& truth, const Tensor& matches,
                                const Tensor& weights, const std::optional<Tensor>& strides) {
  static const auto op = find_operator<decltype(anchor_distribution_loss)>("mylib::anchor_distribution_loss");
  return op.call(logits, points, truth, matches, weights, strides);
}

Tensor anchor_mask_loss(const Tensor& prototypes, const Tensor& coefficients, const Tensor& truth,
                        const Tensor& matches, const Tensor& masks, const Tensor& instances, bool overlap) {
  static const auto op = find_operator<decltype(anchor_mask_loss)>("mylib::anchor_mask_loss");
  return op.call(prototypes, coefficients, truth, matches, masks, instances, overlap);
}

namespace {

struct MetaKernels {
  static Tensor losses(AnchorLossCall& call) {
    return call.predictions.new_empty_symint(call.matches.sym_sizes(), call.dtype);
  }

  static std::vector<Tensor> gradients(AnchorLossCall& call, const Tensor&, c10::ArrayRef<bool> needed) {
    std::vector<Tensor> found;
    if (call.kind == AnchorLossCall::kMasks && needed.front()) found.push_back(at::empty_like(call.prototypes));
    if (needed.back()) found.push_back(at::empty_like(call.predictions));
    return found;
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(mylib, m) {
  for (const char* schema : {
           "anchor_class_loss(Tensor logits, Tensor labels, Tensor matches, Tensor weights, "
           "Tensor? class_weights=None) -> Tensor",
           "_anchor_class_loss_backward(Tensor grad, Tensor logits, Tensor labels, Tensor matches, Tensor weights, "
           "Tensor? class_weights, bool[1] needed) -> Tensor[]",
           "anchor_box_loss(Tensor boxes, Tensor truth, Tensor matches, Tensor weights, Tensor? strides=None, "
           "float variance_floor=0.0) -> Tensor",
           "_anchor_box_loss_backward(Tensor grad, Tensor boxes, Tensor truth, Tensor matches, Tensor weights, "
           "Tensor? strides, float variance_floor, bool[1] needed) -> Tensor[]",
           "anchor_distribution_loss(Tensor logits, Tensor points, Tensor truth, Tensor matches, Tensor weights, "
           "Tensor? strides=None) -> Tensor",
           "_anchor_distribution_loss_backward(Tensor grad, Tensor logits, Tensor points, Tensor truth, "
           "Tensor matches, Tensor weights, Tensor? strides, bool[1] needed) -> Tensor[]",
           "anchor_mask_loss(Tensor prototypes, Tensor coefficients, Tensor truth, Tensor matches, Tensor masks, "
           "Tensor instances, bool overlap=False) -> Tensor",
           "_anchor_mask_loss_backward(Tensor grad, Tensor prototypes, Tensor coefficients, Tensor truth, "
           "Tensor matches, Tensor masks, Tensor instances, bool overlap, bool[2] needed) -> Tensor[]",
       }) {
    m.def(schema, {at::Tag::pt2_compliant_tag});
  }
}

TORCH_LIBRARY_IMPL(mylib, Meta, m) {
  register_anchor_losses<MetaKernels>(m);
  register_anchor_mask_loss<MetaKernels>(m);
}

}  // namespace mylib::ops
