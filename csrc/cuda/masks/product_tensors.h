// The tensor side of mask_product.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

#include "cuda/base/tensors.h"
#include "cuda/masks/mask_product.h"

namespace mylib::cuda {

// Coefficients times prototypes, of which each mask needs only its window.
template <typename T>
class MaskProduct {
  static constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;

 public:
  MaskProduct(Stream stream, const at::Tensor& prototypes, const at::Tensor& coefficients, const Window* windows)
      : stream_(stream),
        prototypes_(prototypes),
        coefficients_(coefficients.to(kType).contiguous()),
        coefficients_type_(coefficients.scalar_type()),
        product_{maps_of(prototypes), coefficients_.const_data_ptr<T>(), windows, coefficients.size(0)} {}

  const Product<T>& for_kernels() const { return product_; }

  // Uninitialised, in the product's shape.
  at::Tensor new_maps() const {
    return coefficients_.new_empty({product_.masks, prototypes_.size(1), prototypes_.size(2)});
  }

  // From the product's gradient, which is dense and is read inside the windows.
  std::vector<at::Tensor> gradients(const at::Tensor& grad, std::array<bool, 2> needed) const {
    std::vector<at::Tensor> results;
    if (needed[0]) {
      const at::Tensor result = coefficients_.new_empty(prototypes_.sizes());
      Launchers::prototypes_gradient(stream_, product_, grad.const_data_ptr<T>(), result.mutable_data_ptr<T>());
      results.push_back(result.to(prototypes_.scalar_type()));
    }
    if (needed[1]) {
      const at::Tensor result = coefficients_.new_empty(coefficients_.sizes());
      Launchers::coefficients_gradient(stream_, product_, grad.const_data_ptr<T>(), result.mutable_data_ptr<T>());
      results.push_back(result.to(coefficients_type_));
    }
    return results;
  }

 private:
  using Launchers = ProductLaunchers<T>;

  Stream stream_;
  at::Tensor prototypes_, coefficients_;
  at::ScalarType coefficients_type_;
  Product<T> product_;
};

// The pixels inside each of the boxes [N, 4].
inline DeviceArray<Window> windows_inside(Stream stream, const at::Tensor& boxes, int64_t height, int64_t width) {
  const DeviceArray<Window> windows(boxes, boxes.size(0));
  const at::Tensor wide = boxes.to(at::kDouble).contiguous();
  launch_windows_inside(stream, wide.const_data_ptr<double>(), boxes.size(0), height, width, windows.data());
  return windows;
}

}  // namespace mylib::cuda
