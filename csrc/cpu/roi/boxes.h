// Reads the boxes of a call: checks them, and finds the map and the image of each.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "ops/roi/call.h"

namespace mylib::cpu {

struct PlacedBox {
  int64_t image;  // counted through the maps: map * batch + image
  float top;      // boxes go from the top down, so that neighbours find their rows in the cache
  int64_t row;
};

struct PlacedBoxes {
  at::Tensor coordinates;         // the boxes, contiguous, as float32 or float64
  std::vector<PlacedBox> placed;  // by image
  std::vector<int64_t> not_finite, without_map;

  at::ArrayRef<PlacedBox> of_image(int64_t image) const;
};

// `like` has the features' dtype. Throws for an image index outside the batch.
PlacedBoxes place_boxes(const roi::Call& call, const at::Tensor& boxes, const at::Tensor& like, int64_t batch);

}  // namespace mylib::cpu
