#pragma once

#include <ATen/core/Tensor.h>

#include "cuda/nms/ranking.h"
#include "ops/nms/arguments.h"

namespace mylib::cuda {

// Fills in the scores and the order of a `ranking`, runs it, and returns the order.
inline at::Tensor ranked_order(Stream stream, Ranking ranking, const at::Tensor& scores) {
  const at::Tensor values = in_compute_type(scores);
  const at::Tensor order = values.new_empty({ranking.lists * ranking.length}, at::kLong);
  ranking.scores = values.const_data_ptr();
  ranking.are_double = values.scalar_type() == at::kDouble;
  ranking.order = order.mutable_data_ptr<int64_t>();
  const at::Tensor workspace = values.new_empty({ranking_workspace_bytes(ranking)}, at::kByte);
  launch_ranking(stream, ranking, workspace.mutable_data_ptr());
  return order;
}

// The indices of a list of scores, best first and equal ones as they came. There is at least one.
inline at::Tensor best_first(Stream stream, const at::Tensor& scores) {
  return ranked_order(stream, Ranking{1, scores.numel()}, scores);
}

}  // namespace mylib::cuda
