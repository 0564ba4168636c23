// Deformable attention on CUDA. A sample is one point of one level, for one query and head.
//
//   ms_deform_attn.cu    the forward, and the gradients of the locations and weights
//   attention_value.cu   the gradient of the value
#pragma once

#include "common/ms_deform_attn.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// The rows (h, w) of spatial_shapes: on the device, where kernels check them, or else by value.
struct LevelShapes {
  static constexpr int kFew = 16;  // so many can go by value, and each block lists them for itself

  const int64_t* on_device;
  int32_t by_value[2 * kFew];
  const AttentionLevel* listed;  // for more than a few
};

// Locations, weights and their gradients are dense, and float64 beside a float64 value, otherwise float32.
struct AttentionProblem {
  AttentionSizes sizes;  // a query and head has at most 2³⁰ samples
  LevelShapes shapes;
  Dtype dtype;     // of every HeadRows
  HeadRows value;  // its pixels are fewer than 2³² bytes apart
  const void *locations, *weights;
};

void launch_attention_levels(Stream stream, const AttentionProblem& problem, AttentionLevel* listed);

void launch_attention(Stream stream, const AttentionProblem& problem, HeadRows output);

void launch_attention_slopes(Stream stream, const AttentionProblem& problem, HeadRows grad, void* grad_locations,
                             void* grad_weights);

// The rest give the value's gradient, which is dense. They need at least one sample.

// For few queries: writes it in the value's dtype.
bool attention_fits_tiles(const AttentionProblem& problem);
void launch_attention_tiles(Stream stream, const AttentionProblem& problem, HeadRows grad, void* grad_value);

// For many: adds to it, in the type of the weights, by atomics.
void launch_attention_merge(Stream stream, const AttentionProblem& problem, HeadRows grad, void* sums);

// In a fixed order. The first lists a key for each sample's cell. The second takes the keys after a stable sort, with
// the sample that each came from, and writes the gradient in the value's dtype.
void launch_attention_cells(Stream stream, const AttentionProblem& problem, int64_t* cells);
void launch_attention_gather(Stream stream, const AttentionProblem& problem, HeadRows grad, const int64_t* sorted_cells,
                             const int64_t* samples, void* grad_value);

}  // namespace mylib::cuda
