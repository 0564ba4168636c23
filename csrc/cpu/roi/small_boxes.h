// Boxes that read so few values, over all their channels, that working out taps for the vector kernels would cost more
// than reading the values one by one. Whether a box is small does not depend on the other boxes.
#pragma once

#include <vector>

#include "cpu/roi/job.h"

namespace mylib::cpu {

// Returns how many boxes are not small. `map` is the first.
int64_t move_small_boxes_last(const RoiJob& job, const at::Tensor& map, std::vector<PlacedBox>& boxes);

// The forward writes the boxes' rows of `pooled`, and of `argmax` if it is defined. The backward takes boxes that are
// sorted by image, and adds to `maps`.
void sample_small_boxes(const RoiJob& job, BoxList boxes, at::TensorList maps, const at::Tensor& pooled,
                        const at::Tensor& argmax);

}  // namespace mylib::cpu
