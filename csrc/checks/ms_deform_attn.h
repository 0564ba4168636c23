#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "common/ms_deform_attn.h"

namespace mylib::checks {

// The checked arguments of ms_deform_attn.
class Attention {
 public:
  Attention(at::Tensor value, at::Tensor shapes, at::Tensor locations, at::Tensor weights);

  void check_grad(const at::Tensor& grad) const;

  c10::SymDimVector output_shape() const;

  // float64 if any of the three floating arguments is, otherwise float32.
  at::ScalarType compute_type() const;

  // The rest need real tensors.
  AttentionSizes sizes() const;

  // Reads and checks `spatial_shapes`, which must be on the CPU.
  std::vector<AttentionLevel> levels() const;

  // As kernels read them. `like_value` takes the value or the output's gradient: it stays in place if its last
  // dimension is dense, and in half precision unless sums are float64. `dense` takes the locations or the weights.
  at::Tensor like_value(const at::Tensor& tensor) const;
  at::Tensor dense(const at::Tensor& tensor) const { return tensor.to(compute_type()).contiguous(); }

 private:
  at::Tensor value_, shapes_, locations_, weights_;
};

}  // namespace mylib::checks
