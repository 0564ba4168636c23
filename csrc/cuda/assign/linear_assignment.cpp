#include "cuda/assign/linear_assignment.h"

#include <torch/library.h>

#include "cuda/base/tensors.h"
#include "ops/assign/linear_assignment_call.h"

namespace mylib::cuda {
namespace {

at::Tensor linear_assignment(const at::Tensor& costs, const std::optional<at::Tensor>& counts) {
  const LinearAssignmentCall call(costs, counts);
  call.check_limits();
  const DeviceGuard guard(costs);
  const at::Tensor matches = call.empty_result();
  if (matches.numel() == 0) return matches;
  // The kernel reads one target's costs at a time.
  const at::Tensor turned = costs.transpose(-1, -2);
  const at::Tensor dense = turned.to(call.cost_type(), false, false, at::MemoryFormat::Contiguous).contiguous();
  const at::Tensor used = call.dense_counts();

  AssignmentBatch batch{};
  batch.costs = dense.const_data_ptr(), batch.is_double = call.cost_type() == at::kDouble;
  batch.counts = counts ? used.const_data_ptr<int64_t>() : nullptr;
  batch.queries = costs.size(-2), batch.targets = costs.size(-1), batch.problems = matches.numel() / batch.targets;
  const DeviceArray<char> workspace(costs, batch.problems * assignment_workspace_bytes(batch.queries, batch.targets));
  batch.workspace = workspace.data(), batch.matches = matches.mutable_data_ptr<int64_t>();
  launch_linear_assignment(guard.stream(), batch);
  return matches;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("linear_assignment", TORCH_FN(linear_assignment));
}

}  // namespace mylib::cuda
