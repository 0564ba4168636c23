#include <torch/library.h>

#include "cpu/masks/loss_plan.h"
#include "ops/masks/route_checks.h"

namespace mylib::cpu {
namespace {

using at::Tensor;

Tensor forward(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes, const Tensor& targets) {
  const checks::RouteResult result = checks::assembled_mask_loss(prototypes, coefficients, boxes, targets);
  return with_compute_type(result.dtype, [&](auto element) {
    const auto windows = windows_inside(boxes, prototypes.size(1), prototypes.size(2));
    return LossPlan<decltype(element)>(prototypes, coefficients, targets, windows).losses();
  });
}

std::vector<Tensor> backward(const Tensor& grad, const Tensor& prototypes, const Tensor& coefficients,
                             const Tensor& boxes, const Tensor& targets, std::array<bool, 2> needed) {
  checks::assembled_mask_loss(prototypes, coefficients, boxes, targets).check_grad(grad);
  return with_compute_type(grad.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const LossPlan<T> plan(prototypes, coefficients, targets,
                           windows_inside(boxes, prototypes.size(1), prototypes.size(2)));
    return plan.gradients(grad.contiguous().const_data_ptr<T>(), prototypes.scalar_type(), coefficients.scalar_type(),
                          needed);
  });
}

}  // namespace

std::vector<Tensor> product_gradients(const Tensor& grad_product, const Tensor& prototypes, const Tensor& coefficients,
                                      const std::vector<Window>& windows, std::array<bool, 2> needed) {
  return with_compute_type(grad_product.scalar_type(), [&](auto element) {
    return LossPlan<decltype(element)>(prototypes, coefficients, grad_product, windows)
        .gradients(nullptr, prototypes.scalar_type(), coefficients.scalar_type(), needed);
  });
}

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("assembled_mask_loss", TORCH_FN(forward));
  m.impl("_assembled_mask_loss_backward", TORCH_FN(backward));
}

}  // namespace mylib::cpu
