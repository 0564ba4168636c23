// For each operator of mask_routes.h, a function that checks its arguments and describes its result.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/route.h"

namespace mylib::checks {

struct RouteArguments {
  c10::SymIntArrayRef size;
  at::OptionalSymIntArrayRef via = std::nullopt, crop = std::nullopt;

  // Axis 0 is the rows. It needs real sizes that have passed the checks.
  RouteAxis axis(const at::Tensor& maps, int axis) const;
};

// Of arguments that have passed the checks.
inline Pasting pasting(const at::Tensor& masks, const at::Tensor& boxes, bool aligned) {
  return {static_cast<int32_t>(masks.size(1)), static_cast<int32_t>(masks.size(2)), aligned,
          boxes.scalar_type() == at::kDouble};
}

struct RouteResult {
  const char* op;
  c10::SymDimVector shape;
  at::ScalarType dtype;
  at::Device device;

  // Of a backward operator's upstream gradient.
  void check_grad(const at::Tensor& grad) const;
};

RouteResult resize_masks(const at::Tensor& logits, const RouteArguments& route, std::optional<double> threshold);

RouteResult assemble_masks(const at::Tensor& prototypes, const at::Tensor& coefficients, const at::Tensor& boxes,
                           const RouteArguments& route, std::optional<double> threshold);

RouteResult mask_stability(const at::Tensor& logits, const RouteArguments& route);

RouteResult resize_argmax(const at::Tensor& scores, const RouteArguments& route);

RouteResult paste_masks(const at::Tensor& masks, const at::Tensor& boxes, c10::SymIntArrayRef size,
                        std::optional<double> threshold);

RouteResult assembled_mask_loss(const at::Tensor& prototypes, const at::Tensor& coefficients, const at::Tensor& boxes,
                                const at::Tensor& targets);

}  // namespace mylib::checks
