// A checked call of one of the anchors' losses, and the registration that Meta, CPU and CUDA share.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <array>
#include <optional>
#include <vector>

#include "common/anchor_losses.h"

namespace mylib {

struct AnchorLossCall {
  enum Kind { kClasses, kBoxes, kDistributions, kMasks };
  using Tensor = at::Tensor;
  using Optional = std::optional<Tensor>;

  static AnchorLossCall of_classes(const Tensor& logits, const Tensor& labels, const Tensor& matches,
                                   const Tensor& weights, const Optional& class_weights);
  static AnchorLossCall of_boxes(const Tensor& boxes, const Tensor& truth, const Tensor& matches, const Tensor& weights,
                                 const Optional& strides, double variance_floor);
  static AnchorLossCall of_distributions(const Tensor& logits, const Tensor& points, const Tensor& truth,
                                         const Tensor& matches, const Tensor& weights, const Optional& strides);
  static AnchorLossCall of_masks(const Tensor& prototypes, const Tensor& coefficients, const Tensor& truth,
                                 const Tensor& matches, const Tensor& masks, const Tensor& instances, bool overlap);

  void check_grad(const Tensor& grad) const;

  // Raises unless every match, and the label that it leads to, is in range. The targets are on the CPU.
  template <typename T>
  void check_values(const AnchorTargets<T>& targets) const;

  // Makes the targets contiguous and of their kernel's types. The result points into this call.
  template <typename T>
  AnchorTargets<T> for_kernels();

  Kind kind;
  const char* op;
  Tensor predictions;  // [B, A, ...]: logits, boxes or coefficients
  Tensor matches;
  at::ScalarType dtype = at::kFloat;  // of the losses, and what kernels compute in

  // Those that a loss does not have are undefined. A mask loss has its instances in `labels`.
  Tensor labels = {}, weights = {}, class_weights = {}, truth = {}, points = {}, strides = {};
  Tensor prototypes = {}, masks = {};
  double variance_floor = 0;
  bool overlap = false;
};

// Turns `kCheck`, one of the functions above, into an operator's two kernels. `Kernels` has
//   static Tensor losses(AnchorLossCall&);
//   static std::vector<Tensor> gradients(AnchorLossCall&, const Tensor& grad, c10::ArrayRef<bool> needed);
// A gradient is laid out as at::empty_like would.
template <typename Kernels, auto kCheck, size_t kVariables = 1>
struct AnchorLossOperator;

template <typename Kernels, typename... Arguments, AnchorLossCall (*kCheck)(Arguments...), size_t kVariables>
struct AnchorLossOperator<Kernels, kCheck, kVariables> {
  static at::Tensor forward(Arguments... arguments) {
    AnchorLossCall call = kCheck(arguments...);
    return Kernels::losses(call);
  }

  static std::vector<at::Tensor> backward(const at::Tensor& grad, Arguments... arguments,
                                          std::array<bool, kVariables> needed) {
    AnchorLossCall call = kCheck(arguments...);
    call.check_grad(grad);
    return needed == decltype(needed){} ? std::vector<at::Tensor>() : Kernels::gradients(call, grad, needed);
  }

  static void add_to(torch::Library& m, const std::string& name) {
    m.impl(name.c_str(), &forward);
    m.impl(("_" + name + "_backward").c_str(), &backward);
  }
};

template <typename Kernels>
void register_anchor_losses(torch::Library& m) {
  AnchorLossOperator<Kernels, &AnchorLossCall::of_classes>::add_to(m, "anchor_class_loss");
  AnchorLossOperator<Kernels, &AnchorLossCall::of_boxes>::add_to(m, "anchor_box_loss");
  AnchorLossOperator<Kernels, &AnchorLossCall::of_distributions>::add_to(m, "anchor_distribution_loss");
}

template <typename Kernels>
void register_anchor_mask_loss(torch::Library& m) {
  AnchorLossOperator<Kernels, &AnchorLossCall::of_masks, 2>::add_to(m, "anchor_mask_loss");
}

}  // namespace mylib
