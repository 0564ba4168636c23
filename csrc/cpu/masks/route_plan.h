// What the operators on a route share: tensors as kernels read them, and the cut into tasks.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <vector>

#include "cpu/masks/simd/route.h"

namespace mylib::cpu {

// Of a tensor [maps, h, w] or [images, maps, h, w].
StoredMaps stored_maps(const at::Tensor& tensor);

// The pixels inside each of the boxes [N, 4].
std::vector<Window> windows_inside(const at::Tensor& boxes, int64_t height, int64_t width);

std::vector<PastedBox> pasted_boxes(const at::Tensor& boxes, const at::Tensor& masks, bool aligned);

struct Bands {
  std::vector<Band> list;
  bool threaded;
  int64_t stack_size = 1;  // the results in a band
};

// Cuts the windows' rows into tasks. `pixel_cost` is a pixel's work, as a multiple of one in a plain enlargement.
Bands cut_into_bands(const std::vector<Window>& windows, double pixel_cost);

// Whether the kernels that resize a stack of maps at once are the faster, for results of this size.
bool repays_stacking(const StoredMaps& maps, int64_t height, int64_t width, bool for_labels);

// Maps [C, h, w] as `dtype`, which is float or double, with the pixels of a row adjacent.
at::Tensor with_dense_rows(const at::Tensor& maps, at::ScalarType dtype);

// The needed gradients of coefficients times prototypes, from that of the product, which is read inside the windows.
std::vector<at::Tensor> product_gradients(const at::Tensor& grad_product, const at::Tensor& prototypes,
                                          const at::Tensor& coefficients, const std::vector<Window>& windows,
                                          std::array<bool, 2> needed);

}  // namespace mylib::cpu
