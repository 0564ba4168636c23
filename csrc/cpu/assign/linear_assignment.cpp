// A task is one problem. The largest go first, so that no thread starts on one when the others are nearly done.
#include "cpu/assign/simd/linear_assignment.h"

#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/base/tensors.h"
#include "ops/assign/linear_assignment_call.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kLeastCostsForThreads = 16384;

at::Tensor linear_assignment(const at::Tensor& costs, const std::optional<at::Tensor>& counts) {
  const LinearAssignmentCall call(costs, counts);
  call.check_limits();
  const at::Tensor matches = call.empty_result();
  if (matches.numel() == 0) return matches;
  const int64_t queries = costs.size(-2), targets = costs.size(-1), problems = matches.numel() / targets;

  std::vector<int64_t> used(problems, targets), order(problems);
  if (counts) std::copy_n(call.dense_counts().const_data_ptr<int64_t>(), problems, used.begin());
  for (const int64_t count : used) {
    TORCH_CHECK_VALUE(count >= 0 && count <= targets, "linear_assignment: counts must be from 0 to ", targets, ", got ",
                      count);
  }
  std::iota(order.begin(), order.end(), 0);
  if (counts) std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return used[a] > used[b]; });

  const at::Tensor dense = costs.to(call.cost_type()).contiguous();
  with_compute_type(call.cost_type(), [&](auto zero) {
    using Cost = decltype(zero);
    const AssignmentBatch<Cost> batch{dense.const_data_ptr<Cost>(),       used.data(), order.data(), queries, targets,
                                      matches.mutable_data_ptr<int64_t>()};
    const auto solve = [&](TaskQueue& queue) {
      with_isa([&](auto isa) { LinearAssignmentKernels<isa(), Cost>::solve(batch, queue); });
    };
    parallel_workers(problems, solve, dense.numel() >= kLeastCostsForThreads);
  });
  return matches;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("linear_assignment", TORCH_FN(linear_assignment));
}

}  // namespace mylib::cpu
