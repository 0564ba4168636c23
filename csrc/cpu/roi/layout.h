// Chooses how each map of a RoI call is read.
//
// Planar maps are read in place by the planes kernels, and channels-last ones by the pixels kernels. A planar map goes
// through a transposed tile, to the pixels kernels, if it is narrower than a vector, if its boxes read it many times
// over, or if it lies under rotated boxes or under many wide boxes with few samples. The position-sensitive operators
// have tiles of their own, for maps under many boxes.
#pragma once

#include "cpu/roi/job.h"

namespace mylib::cpu {

// Known before the width of the vectors is, since it decides that.
bool may_use_planes(const RoiJob& job, BoxList boxes, at::TensorList maps);

// Fills in `job.maps`.
void choose_layouts(RoiJob& job, BoxList boxes, at::TensorList maps);

}  // namespace mylib::cpu
