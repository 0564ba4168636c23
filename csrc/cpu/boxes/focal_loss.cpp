#include "ops/boxes/focal_loss.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/boxes/simd/focal_loss.h"
#include "ops/base/upstream.h"

namespace mylib::cpu {
namespace {

// Tasks are fixed by the size alone, so that a sum has the same bits on any number of threads. Long ones keep two
// threads from faulting the same huge page in.
constexpr int64_t kShortestTask = 8192, kLongestTask = 1 << 19, kTasksWanted = 64;

FocalArray array_of(const at::Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.scalar_type()};
}

double run(const FocalCall& call, const FocalProblem& problem, FocalPart part) {
  const int64_t count = call.inputs.numel();
  const int64_t length = std::clamp(round_up(count / kTasksWanted, kShortestTask), kShortestTask, kLongestTask);
  std::vector<double> sums(ceil_div(count, length));
  parallel_stretches(sums.size(), [&](int64_t task) {
    sums[task] = with_compute_type(call.compute_type(), [&](auto zero) {
      return with_isa([&](auto isa) {
        return FocalKernels<isa(), decltype(zero)>::run(problem, part, task * length,
                                                        std::min(count, (task + 1) * length));
      });
    });
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

at::Tensor sigmoid_focal_loss(const at::Tensor& inputs, const at::Tensor& targets, double alpha, double gamma,
                              std::string_view reduction) {
  const FocalCall call(inputs, targets, alpha, gamma, reduction);
  const at::Tensor logits = call.readable(inputs), labels = call.readable(targets);
  FocalProblem problem{call.options, array_of(logits), array_of(labels)};
  if (call.is_reduced()) {
    const double total = run(call, problem, FocalPart::kLoss) * call.scale();
    return at::scalar_tensor(total, at::kDouble).to(call.compute_type());
  }
  const at::Tensor losses = empty_output(inputs.sizes(), call.loss_type);
  problem.output = array_of(losses);
  run(call, problem, FocalPart::kLoss);
  return losses;
}

std::vector<at::Tensor> backward(const at::Tensor& grad, const at::Tensor& inputs, const at::Tensor& targets,
                                 double alpha, double gamma, std::string_view reduction, std::array<bool, 2> needed) {
  const FocalCall call(inputs, targets, alpha, gamma, reduction);
  call.check_upstream(grad);
  const at::Tensor given[2] = {inputs, targets}, dense[2] = {call.readable(inputs), call.readable(targets)};
  const at::Tensor upstream = call.readable(without_repeats(grad));
  FocalProblem problem{call.options, array_of(dense[0]), array_of(dense[1])};
  if (upstream.dim() == 0) {
    problem.scale = upstream.item<double>() * call.scale();
  } else {
    problem.upstream = array_of(upstream);
  }
  std::vector<at::Tensor> found;
  for (int i = 0; i < 2; ++i) {
    if (!needed[i]) continue;
    const at::Tensor gradient = empty_output(inputs.sizes(), dense[i].scalar_type());
    problem.output = array_of(gradient);
    run(call, problem, i == 0 ? FocalPart::kLogitGradient : FocalPart::kTargetGradient);
    found.push_back(gradient.to(given[i].scalar_type()));
  }
  return found;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("sigmoid_focal_loss", TORCH_FN(sigmoid_focal_loss));
  m.impl("_sigmoid_focal_loss_backward", TORCH_FN(backward));
}

}  // namespace mylib::cpu
