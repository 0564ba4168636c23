#include "cuda/boxes/focal_loss.h"

#include <torch/library.h>

#include "cuda/base/host.h"
#include "ops/base/upstream.h"
#include "ops/boxes/focal_loss.h"

namespace mylib::cuda {
namespace {

FocalArray array_of(const at::Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor)};
}

FocalProblem problem_of(const FocalCall& call, const at::Tensor& logits, const at::Tensor& targets) {
  return {call.options, logits.numel(), call.compute_type() == at::kDouble, array_of(logits), array_of(targets)};
}

at::Tensor sigmoid_focal_loss(const at::Tensor& inputs, const at::Tensor& targets, double alpha, double gamma,
                              std::string_view reduction) {
  const FocalCall call(inputs, targets, alpha, gamma, reduction);
  const DeviceGuard guard(inputs);
  const at::Tensor logits = call.readable(inputs), labels = call.readable(targets);
  FocalProblem problem = problem_of(call, logits, labels);
  if (call.is_reduced()) {
    const at::Tensor sums = inputs.new_empty({focal_blocks(problem.count)}, at::kDouble);
    launch_focal_loss(guard.stream(), problem, sums.mutable_data_ptr<double>());
    return sums.sum().mul(call.scale()).to(call.compute_type());
  }
  const at::Tensor losses = inputs.new_empty(inputs.sizes(), call.loss_type);
  problem.output = array_of(losses);
  launch_focal_loss(guard.stream(), problem, nullptr);
  return losses;
}

std::vector<at::Tensor> backward(const at::Tensor& grad, const at::Tensor& inputs, const at::Tensor& targets,
                                 double alpha, double gamma, std::string_view reduction, std::array<bool, 2> needed) {
  const FocalCall call(inputs, targets, alpha, gamma, reduction);
  call.check_upstream(grad);
  const DeviceGuard guard(inputs);
  const at::Tensor given[2] = {inputs, targets}, dense[2] = {call.readable(inputs), call.readable(targets)};
  const at::Tensor upstream = call.readable(without_repeats(grad));
  FocalProblem problem = problem_of(call, dense[0], dense[1]);
  problem.upstream = array_of(upstream);
  problem.upstream_stride = upstream.dim() == 0 ? 0 : 1;
  problem.scale = call.scale();
  std::vector<at::Tensor> found;
  for (int i = 0; i < 2; ++i) {
    if (!needed[i]) continue;
    const at::Tensor gradient = dense[i].new_empty(inputs.sizes());
    problem.output = array_of(gradient);
    launch_focal_gradient(guard.stream(), problem, i == 0);
    found.push_back(gradient.to(given[i].scalar_type()));
  }
  return found;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("sigmoid_focal_loss", TORCH_FN(sigmoid_focal_loss));
  m.impl("_sigmoid_focal_loss_backward", TORCH_FN(backward));
}

}  // namespace mylib::cuda
