#pragma once

#include "common/ms_deform_attn.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// The rows (h, w) of spatial_shapes: on the device, where kernels check them, or else by value.
struct LevelShapes {
  static constexpr int kMostByValue = 16;

  const int64_t* on_device;
  int32_t by_value[2 * kMostByValue];
};

// Locations, weights and all gradients are dense, and float64 beside a float64 value, otherwise float32.
struct AttentionProblem {
  AttentionSizes sizes;
  LevelShapes shapes;
  Dtype dtype;  // of every HeadRows
  HeadRows value;
  const void *locations, *weights;
};

struct AttentionGradients {
  void *value, *locations, *weights;
};

void launch_attention(Stream stream, const AttentionProblem& problem, HeadRows output);

// Adds to the value's gradient by atomics. Given `cells`, it instead writes there a key for each sample's cell.
void launch_attention_backward(Stream stream, const AttentionProblem& problem, HeadRows grad,
                               AttentionGradients gradients, int64_t* cells);

// Writes the value's gradient with sums in a fixed order, from the sorted keys and the sample that each came from.
void launch_attention_gather(Stream stream, const AttentionProblem& problem, HeadRows grad, const int64_t* sorted_cells,
                             const int64_t* samples, void* grad_value);

}  // namespace mylib::cuda
