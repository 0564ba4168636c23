// Rotated boxes on an image, a mask or a thin map. With so few channels, storing the taps would cost more than using
// them.
#pragma once

#include "cpu/roi/job.h"

namespace mylib::cpu {

bool suits_direct_sampling(const RoiJob& job);

// The forward writes the boxes' rows of `pooled`, and the backward all of `map`. There is at least one box, and they
// are sorted by image.
void sample_rotated_directly(const RoiJob& job, BoxList boxes, const at::Tensor& map, const at::Tensor& pooled);

}  // namespace mylib::cpu
