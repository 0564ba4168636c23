// A checked call of linear_assignment, for Meta, CPU and CUDA alike.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace mylib {

struct LinearAssignmentCall {
  LinearAssignmentCall(const at::Tensor& costs, const std::optional<at::Tensor>& counts);

  at::Tensor empty_result() const;
  at::ScalarType cost_type() const { return costs.scalar_type() == at::kDouble ? at::kDouble : at::kFloat; }

  // Refuses a problem that could take hours. It needs real sizes, so only kernels call it.
  void check_limits() const;

  // One int64 for each problem, contiguous, or an undefined tensor if every column takes part.
  at::Tensor dense_counts() const;

  at::Tensor costs;
  std::optional<at::Tensor> counts;
};

}  // namespace mylib
