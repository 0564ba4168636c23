#pragma once

#include "common/route.h"
#include "cuda/base/maps.h"

namespace mylib::cuda {

// Coefficients times prototypes, inside a window of each mask. Kernels compute in T.
template <typename T>
struct Product {
  Maps prototypes;
  const T* coefficients;  // dense [masks, prototypes]
  const Window* windows;
  int64_t masks;
};

void launch_windows_inside(Stream stream, const double* boxes, int64_t count, int32_t height, int32_t width,
                           Window* windows);

// Pointers are to dense arrays. Those of the product's shape are read and written only inside the windows.
template <typename T>
struct ProductLaunchers {
  static void values(Stream stream, const Product<T>& product, T* values);

  // [masks, height]: the cross-entropy of each row of each window, and 0 for the other rows.
  static void row_losses(Stream stream, const Product<T>& product, const Maps& targets, T* losses);

  // The product's gradient, from that of each mask's loss.
  static void loss_gradient(Stream stream, const Product<T>& product, const Maps& targets, const T* upstream, T* grad);

  static void prototypes_gradient(Stream stream, const Product<T>& product, const T* grad, T* result);
  static void coefficients_gradient(Stream stream, const Product<T>& product, const T* grad, T* result);
};

}  // namespace mylib::cuda
