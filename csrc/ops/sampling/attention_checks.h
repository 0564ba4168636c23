#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>
#include <vector>

#include "common/ms_deform_attn.h"

namespace mylib::checks {

// The floating arguments as kernels read them. Locations and weights are contiguous and of the compute type.
struct AttentionOperands {
  AttentionSizes sizes;
  at::Tensor value, locations, weights;

  // `tensor` is [B, rows, heads, D] or [B, rows, heads * D].
  HeadRows rows_of(const at::Tensor& tensor) const {
    return {const_cast<void*>(tensor.const_data_ptr()), tensor.stride(0), tensor.stride(1),
            tensor.dim() == 4 ? tensor.stride(2) : sizes.depth};
  }
};

// The checked arguments of ms_deform_attn.
class Attention {
 public:
  Attention(at::Tensor value, at::Tensor shapes, at::Tensor locations, at::Tensor weights);

  void check_grad(const at::Tensor& grad) const;

  c10::SymDimVector output_shape() const;

  // float64 if any of the three floating arguments is, otherwise float32.
  at::ScalarType compute_type() const;

  // The rest need real tensors.
  AttentionOperands operands() const;

  // Reads and checks `spatial_shapes`, which must be on the CPU.
  std::vector<AttentionLevel> levels() const;

  // The value or the output's gradient as kernels read it: in place if its last dimension is dense, and in half
  // precision unless sums are float64.
  at::Tensor like_value(const at::Tensor& tensor) const;

  std::tuple<at::Tensor, at::Tensor, at::Tensor> in_argument_types(const at::Tensor& grad_value,
                                                                   const at::Tensor& grad_locations,
                                                                   const at::Tensor& grad_weights) const;

 private:
  AttentionSizes sizes() const;

  at::Tensor value_, shapes_, locations_, weights_;
};

}  // namespace mylib::checks
