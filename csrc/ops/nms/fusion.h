// What the CPU and CUDA kernels of fuse_boxes both fill, and how that becomes the results.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <tuple>

namespace mylib {

// The float64 boxes and scores of a call. A kernel overwrites the row of each fused box's first member with that fused
// box, and gives every other row a negative score.
struct FusionRows {
  FusionRows(const at::Tensor& given_boxes, const at::Tensor& given_scores)
      : boxes(copy_of(given_boxes).view({given_boxes.size(0), 4})), scores(copy_of(given_scores)) {}

  // `rows` are those of the fused boxes, best first.
  std::tuple<at::Tensor, at::Tensor, at::Tensor> results(const at::Tensor& rows, const at::Tensor& given_boxes,
                                                         const at::Tensor& given_scores,
                                                         const std::optional<at::Tensor>& idxs) const {
    return {boxes.index_select(0, rows).to(given_boxes.is_floating_point() ? given_boxes.scalar_type() : at::kFloat),
            scores.index_select(0, rows).to(given_scores.scalar_type()),
            idxs && idxs->defined() ? idxs->index_select(0, rows) : rows.new_zeros(rows.sizes())};
  }

  at::Tensor boxes, scores;

 private:
  static at::Tensor copy_of(const at::Tensor& tensor) {
    return tensor.new_empty(tensor.sizes(), at::kDouble).copy_(tensor);
  }
};

}  // namespace mylib
