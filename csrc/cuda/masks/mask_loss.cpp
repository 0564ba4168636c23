#include <torch/library.h>

#include "cuda/masks/product_tensors.h"
#include "ops/masks/route_checks.h"

namespace mylib::cuda {
namespace {

using at::Tensor;

Tensor floating_or_bool(const Tensor& targets) {
  return targets.is_floating_point() ? targets : targets.to(at::kBool);
}

Tensor forward(const Tensor& prototypes, const Tensor& coefficients, const Tensor& boxes, const Tensor& targets) {
  const checks::RouteResult result = checks::assembled_mask_loss(prototypes, coefficients, boxes, targets);
  const DeviceGuard guard(prototypes);
  const auto windows = windows_inside(guard.stream(), boxes, prototypes.size(1), prototypes.size(2));
  const Tensor truth = floating_or_bool(targets);
  const Tensor of_rows = prototypes.new_empty({boxes.size(0), prototypes.size(1)}, result.dtype);
  with_accumulation_type(result.dtype, [&](auto element) {
    using T = decltype(element);
    const MaskProduct<T> product(guard.stream(), prototypes, coefficients, windows.data());
    ProductLaunchers<T>::row_losses(guard.stream(), product.for_kernels(), maps_of(truth),
                                    of_rows.mutable_data_ptr<T>());
  });
  return of_rows.sum(1);
}

std::vector<Tensor> backward(const Tensor& grad, const Tensor& prototypes, const Tensor& coefficients,
                             const Tensor& boxes, const Tensor& targets, std::array<bool, 2> needed) {
  checks::assembled_mask_loss(prototypes, coefficients, boxes, targets).check_grad(grad);
  const DeviceGuard guard(prototypes);
  const auto windows = windows_inside(guard.stream(), boxes, prototypes.size(1), prototypes.size(2));
  const Tensor truth = floating_or_bool(targets), upstream = grad.contiguous();
  return with_accumulation_type(grad.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const MaskProduct<T> product(guard.stream(), prototypes, coefficients, windows.data());
    const Tensor slopes = product.new_maps();
    ProductLaunchers<T>::loss_gradient(guard.stream(), product.for_kernels(), maps_of(truth),
                                       upstream.const_data_ptr<T>(), slopes.mutable_data_ptr<T>());
    return product.gradients(slopes, needed);
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("assembled_mask_loss", TORCH_FN(forward));
  m.impl("_assembled_mask_loss_backward", TORCH_FN(backward));
}

}  // namespace mylib::cuda
