#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <string_view>
#include <vector>

#include "common/focal_loss.h"
#include "ops/boxes/options.h"

namespace mylib {

// A call of sigmoid_focal_loss, checked, and what its kernels share.
struct FocalCall {
  FocalCall(const at::Tensor& inputs, const at::Tensor& targets, double alpha, double gamma,
            std::string_view reduction);

  at::ScalarType compute_type() const { return loss_type == at::kDouble ? at::kDouble : at::kFloat; }
  bool is_reduced() const { return reduction != Reduction::kNone; }

  // What a sum is multiplied by. As in torch, the mean of nothing is NaN.
  double scale() const { return reduction == Reduction::kMean ? 1.0 / static_cast<double>(inputs.numel()) : 1; }

  // Contiguous, and of `compute_type` or, beside float32, of a half type.
  at::Tensor readable(const at::Tensor& tensor) const;

  void check_upstream(const at::Tensor& grad) const;

  at::Tensor inputs, targets;
  FocalOptions options;
  Reduction reduction;
  at::ScalarType loss_type;
};

}  // namespace mylib
