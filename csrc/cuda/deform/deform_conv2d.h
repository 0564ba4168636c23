// deform_conv2d works through the output in slabs whose columns fit a bounded workspace.
//
// Columns are [pixel, weight group, tap, channel of the group], the order of a channels-last weight. A sample is one
// tap of one pixel for one offset group. Pointers named `Acc` hold float64 for float64 input, and otherwise float32.
#pragma once

#include <cstdint>

#include "common/deform_conv2d.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// Whole images, or part of one. Its columns have fewer than 2³¹ elements.
struct DeformSlab {
  int64_t first_image, images;
  int64_t first_pixel, image_pixels;

  MYLIB_HOST_DEVICE int64_t pixels() const { return images * image_pixels; }
};

// [image, channel, pixel] of Acc. `data` is null for an absent mask.
struct DeformPlanes {
  const void* data;
  int64_t image_stride, channel_stride, pixel_stride;
};

struct DeformSamples {
  deform::Shape shape;
  DeformSlab slab;
  Dtype dtype;
  const void* input;  // channels-last; null if nothing reads it
  DeformPlanes offset, mask;

  MYLIB_HOST_DEVICE int64_t count() const { return slab.pixels() * shape.offset_groups * shape.taps(); }
};

// All of Acc, and null where not wanted.
struct DeformGradients {
  const void* column_grads;
  void* columns;  // receives the samples; may be `column_grads` itself
  void* input;    // channels-last, added to with atomics
  void *offset, *mask;
};

// `columns` has the input's dtype.
void launch_deform_sample(Stream stream, const DeformSamples& samples, void* columns);

void launch_deform_backward(Stream stream, const DeformSamples& samples, const DeformGradients& grads);

// The input's gradient without atomics. The first lists the four corners of each sample: where in the gradient the
// corner's channels start, or -1, and its weight (Acc). The second takes that list after a stable sort by place.
void launch_deform_list_corners(Stream stream, const DeformSamples& samples, int64_t* places, void* weights);
void launch_deform_sum_corners(Stream stream, const DeformSamples& samples, const int64_t* sorted_places,
                               const int64_t* order, const void* weights, const void* column_grads, void* grad_input);

}  // namespace mylib::cuda
