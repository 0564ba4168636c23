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

  // The options' values are left to the kernels, which check them as they read them.
  FocalCall(const at::Tensor& inputs, const at::Tensor& targets, const at::Tensor& alpha, const at::Tensor& gamma,
            std::string_view reduction);

  static void check_alpha(double alpha);
  static void check_gamma(double gamma);

  at::ScalarType compute_type() const { return loss_type == at::kDouble ? at::kDouble : at::kFloat; }
  bool is_reduced() const { return reduction != Reduction::kNone; }

  // What a sum is multiplied by. As in torch, the mean of nothing is NaN.
  double scale() const { return reduction == Reduction::kMean ? 1.0 / static_cast<double>(inputs.numel()) : 1; }

  void check_upstream(const at::Tensor& grad) const;

  // The argument that a gradient belongs to.
  const at::Tensor& variable(FocalPart part) const;

  at::Tensor inputs, targets;
  at::Tensor alpha, gamma;  // undefined where they are numbers
  FocalOptions options;     // where they are
  Reduction reduction;
  at::ScalarType loss_type;
};

// The order in memory that all of a call's arrays share, so that kernels can walk them as flat lists. It is that of the
// targets, which is also how torchvision lays out its losses.
class FocalLayout {
 public:
  explicit FocalLayout(const FocalCall& call);

  at::IntArrayRef strides() const { return strides_; }

  // In this layout, and of the type that is computed in or, beside float32, of a half type. A scalar stays one.
  at::Tensor readable(const at::Tensor& tensor) const;

  // An option as a list that repeats: element i has the value at `i / run % values.numel()`.
  struct Repeating {
    at::Tensor values;
    int64_t run;
  };
  Repeating repeating(const at::Tensor& option, at::ScalarType dtype) const;

 private:
  const FocalCall& call_;
  at::DimVector strides_;
};

}  // namespace mylib
