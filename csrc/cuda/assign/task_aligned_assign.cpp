#include "cuda/assign/task_aligned_assign.h"

#include <torch/library.h>

#include "cuda/base/host.h"
#include "ops/assign/task_aligned_call.h"

namespace mylib::cuda {
namespace {

std::tuple<at::Tensor, at::Tensor> task_aligned_assign(const at::Tensor& scores, const at::Tensor& boxes,
                                                       const at::Tensor& points, const at::Tensor& truth,
                                                       const at::Tensor& labels, const std::optional<at::Tensor>& valid,
                                                       int64_t topk, double alpha, double beta, double min_side,
                                                       std::optional<int64_t> final_topk, double eps,
                                                       std::optional<double> small_side, bool ties_as_topk) {
  TaskAlignedCall call{scores, boxes, points,   truth,      labels, valid,      topk,
                       alpha,  beta,  min_side, final_topk, eps,    small_side, ties_as_topk};
  const at::ScalarType dtype = call.check();
  const DeviceGuard guard(scores);
  const at::IntArrayRef sizes = scores.sizes().slice(0, 2);
  const at::Tensor matches = scores.new_full(sizes, kBackground, at::kLong), weights = scores.new_zeros(sizes, dtype);
  const at::Tensor claims = matches.new_zeros(sizes), owners = matches.new_empty(sizes);
  const at::Tensor overlaps = weights.new_empty(sizes), metrics = weights.new_empty(sizes);
  const auto run = [&](auto zero) {
    using T = decltype(zero);
    const at::Tensor regions = scores.new_empty({labels.numel(), sizeof(Region<T>)}, at::kByte);
    Assignment<T> assignment{};
    assignment.problem = call.for_kernels<T>();
    assignment.scores = scores.const_data_ptr(), assignment.score_dtype = dtype_of(scores);
    assignment.regions = static_cast<Region<T>*>(regions.mutable_data_ptr());
    assignment.claims = static_cast<unsigned long long*>(claims.mutable_data_ptr());
    assignment.owners = owners.mutable_data_ptr<int64_t>();
    assignment.overlaps = overlaps.mutable_data_ptr<T>(), assignment.metrics = metrics.mutable_data_ptr<T>();
    assignment.matches = matches.mutable_data_ptr<int64_t>(), assignment.weights = weights.mutable_data_ptr<T>();
    launch_assignment(guard.stream(), assignment);
  };
  dtype == at::kDouble ? run(double{}) : run(float{});
  return {matches, weights};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("task_aligned_assign", TORCH_FN(task_aligned_assign));
}

}  // namespace mylib::cuda
