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
};

// Cuts the windows' rows into tasks. `pixel_cost` is a pixel's work, as a multiple of one in a plain enlargement.
Bands cut_into_bands(const std::vector<Window>& windows, double pixel_cost);

// The needed gradients of coefficients times prototypes, from that of the product, which is read inside the windows.
std::vector<at::Tensor> product_gradients(const at::Tensor& grad_product, const at::Tensor& prototypes,
                                          const at::Tensor& coefficients, const std::vector<Window>& windows,
                                          std::array<bool, 2> needed);

}  // namespace mylib::cpu
