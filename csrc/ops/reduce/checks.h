#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "common/reduce.h"

namespace mylib::checks {

using ReduceAxes = c10::SmallVector<ReduceAxis, 6>;

// The axes that a kernel walks: each list by rising input stride, merged where possible, and with at least one entry.
struct ReduceLayout {
  ReduceAxes kept, reduced;
};

int64_t position_count(const ReduceAxes& axes);

// The checked arguments of reduce_min or reduce_max. It must not outlive `input`.
class Reduction {
 public:
  Reduction(const at::Tensor& input, at::OptionalIntArrayRef dim, bool keepdim, bool largest);

  bool reduces(int64_t dim) const { return is_reduced_[dim]; }

  c10::SymDimVector result_sizes() const;
  at::Tensor empty_result() const;

  // Checks the backward's arguments. The gradient is dense, with its dimensions in memory in the order of the input's.
  at::Tensor empty_grad_input(const at::Tensor& grad, const at::Tensor& result) const;

  // For an input with elements. The forward leaves out the gradients.
  ReduceLayout layout(const at::Tensor& result, const at::Tensor& grad = {}, const at::Tensor& grad_input = {}) const;

  // Calls `body(ranking)` with the Ranking for the input's dtype and the direction.
  template <typename Body>
  void with_ranking(Body&& body) const {
    const auto width = input_.element_size();
    if (width == 1) return body(ranking<int8_t>());
    if (width == 2) return body(ranking<int16_t>());
    if (width == 4) return body(ranking<int32_t>());
    body(ranking<int64_t>());
  }

  // Calls `body(ranking, T{})` for a floating input with elements of type T.
  template <typename Body>
  void with_floating_ranking(Body&& body) const {
    const auto dtype = input_.scalar_type();
    if (dtype == at::kHalf) return body(ranking<int16_t>(), c10::Half{});
    if (dtype == at::kBFloat16) return body(ranking<int16_t>(), c10::BFloat16{});
    if (dtype == at::kFloat) return body(ranking<int32_t>(), float{});
    body(ranking<int64_t>(), double{});
  }

 private:
  template <typename Key>
  Ranking<Key> ranking() const {
    const Key direction = largest_ ? 0 : -1;
    if (input_.is_floating_point()) {
      return {Ranking<Key>::kHighest, direction, static_cast<Key>((int64_t{1} << mantissa_bits()) - 1)};
    }
    return {0, static_cast<Key>(input_.is_signed() ? direction : direction ^ Ranking<Key>::kLowest), 0};
  }

  int mantissa_bits() const;

  const at::Tensor& input_;
  const char* op_;
  bool keepdim_, largest_;
  c10::SmallVector<bool, 8> is_reduced_;
};

}  // namespace mylib::checks
