// Reads the boxes of a call: checks them, and finds the map and the image of each.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "ops/roi/call.h"

namespace mylib::cpu {

struct PlacedBox {
  PlacedBox() {}  // leaves the members unset, so that sizing a list costs nothing
  PlacedBox(int64_t image, uint32_t row = 0, float top = 0) : image(image), row(row), top(top) {}

  int64_t image;  // counted through the maps: map * batch + image
  uint32_t row;
  float top;
};

using BoxList = at::ArrayRef<PlacedBox>;

struct PlacedBoxes {
  at::Tensor coordinates;  // the boxes, contiguous, as float32 or float64
  std::vector<PlacedBox> placed;
  std::vector<int64_t> not_finite, without_map;
};

// `like` has the features' dtype. Throws for an image index outside the batch.
PlacedBoxes place_boxes(const roi::Call& call, const at::Tensor& boxes, const at::Tensor& like, int64_t batch);

// Both sorts are stable. The second also orders each image's boxes from the top down, so that neighbours find their
// rows in the cache.
void sort_by_image(PlacedBox* boxes, int64_t count);
void sort_by_image_and_top(PlacedBox* boxes, int64_t count);

// Of boxes that are sorted by image.
BoxList boxes_of_image(BoxList boxes, int64_t image);

}  // namespace mylib::cpu
