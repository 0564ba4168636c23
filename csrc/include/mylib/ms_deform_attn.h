#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

#include "api.h"

namespace mylib::ops {

// Multi-scale deformable attention: for each query and head, a weighted sum of bilinear samples of every level.
//   value               [B, S, heads, D], the levels' pixels one after the other, row by row
//   spatial_shapes      [L, 2] integers (h, w), whose products add up to S
//   sampling_locations  [B, Q, heads, L, P, 2] as (x, y) in 0..1; outside a level are zeros
//   attention_weights   [B, Q, heads, L, P]
// Returns [B, Q, heads * D].
MYLIB_API at::Tensor ms_deform_attn(const at::Tensor& value, const at::Tensor& spatial_shapes,
                                    const at::Tensor& sampling_locations, const at::Tensor& attention_weights);

namespace detail {

// Those of value, sampling_locations and attention_weights.
using AttentionGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

AttentionGradients _ms_deform_attn_backward(const at::Tensor& grad, const at::Tensor& value,
                                            const at::Tensor& spatial_shapes, const at::Tensor& sampling_locations,
                                            const at::Tensor& attention_weights);

}  // namespace detail
}  // namespace mylib::ops
