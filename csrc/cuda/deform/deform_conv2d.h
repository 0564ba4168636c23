// deform_conv2d works through the output in slabs whose columns fit a bounded workspace.
//
// A sample is one tap of one pixel for one offset group, and a row is a pixel's place in its slab. Columns are
// [row, weight group, tap, channel of the group], the order of a channels-last weight, and ATen multiplies them.
//
//   columns.cu          samples to columns; in the backward, also the gradients of the offsets and the mask
//   input_gradient.cu   the input's gradient, from those of the samples
//   depthwise.cu        the forward and the weight's gradient of a depthwise layer, which needs no columns
//
// Pointers hold the input's dtype, or are said to hold sums: float64 for float64 input, and otherwise float32.
#pragma once

#include <cstdint>

#include "common/deform_conv2d.h"
#include "cuda/base/maps.h"

namespace mylib::cuda {

// Whole images, or part of one. It has at most 2³⁰ samples, and as many elements in its columns or, if it needs none,
// in its result.
struct DeformSlab {
  int64_t first_image, images;
  int64_t first_pixel, image_pixels;

  MYLIB_HOST_DEVICE int64_t pixels() const { return images * image_pixels; }
};

struct DeformSamples {
  deform::Shape shape;
  DeformSlab slab;
  Dtype dtype;
  const void* input;           // channels-last; null if nothing reads it
  Maps offset, mask;           // `data` is null for an absent mask
  const void* channel_weight;  // [tap, channel], only for a depthwise layer: one with a filter for each channel

  MYLIB_HOST_DEVICE int64_t count() const { return slab.pixels() * shape.offset_groups * shape.taps(); }
};

// Each is null, or has null data, where it is not wanted. `grads` is as for the input's gradient, below.
struct DeformSlopes {
  const void* grads;
  const void* residuals;  // what rounding to 16 bits took from `grads`
  void* columns;          // receives the samples; may be `grads` itself
  Maps offset, mask;      // receive their gradients
};

void launch_deform_sample(Stream stream, const DeformSamples& samples, void* columns);
void launch_deform_slopes(Stream stream, const DeformSamples& samples, const DeformSlopes& slopes);

// These add to the input's gradient, in channels-last sums. `grads` is the gradient of the columns or, for a depthwise
// layer, that of the result as [row, channel].
void launch_deform_merge(Stream stream, const DeformSamples& samples, const void* grads, void* sums);

// The same without atomics. The first lists the four corners of each sample: where in the gradient the corner's
// channels start, or -1, and its weight, in the type of sums. The second takes that list after a stable sort by place.
void launch_deform_list_corners(Stream stream, const DeformSamples& samples, int64_t* places, void* weights);
void launch_deform_sum_corners(Stream stream, const DeformSamples& samples, const int64_t* sorted_places,
                               const int64_t* order, const void* weights, const void* grads, void* sums);

// `result` is [row, channel]. `bias` may be null.
void launch_depthwise(Stream stream, const DeformSamples& samples, const void* bias, void* result);

// Writes the weight's gradient from each kDepthwiseShare rows, in sums [share, tap, channel].
constexpr int64_t kDepthwiseShare = 2048;
void launch_depthwise_weight(Stream stream, const DeformSamples& samples, const void* grads, void* sums);

}  // namespace mylib::cuda
