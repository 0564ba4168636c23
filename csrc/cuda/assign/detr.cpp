#include "cuda/assign/detr.h"

#include <torch/library.h>

#include <array>
#include <vector>

#include "cuda/base/tensors.h"
#include "ops/assign/detr_call.h"

namespace mylib::cuda {
namespace {

at::Tensor matching_cost(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth,
                         const at::Tensor& labels, const std::optional<at::Tensor>& counts, std::string_view class_cost,
                         double class_weight, double l1_weight, double giou_weight, double alpha, double gamma,
                         double eps) {
  DetrCostCall call(logits, boxes, truth, labels, counts, class_cost, class_weight, l1_weight, giou_weight, alpha,
                    gamma, eps);
  const DeviceGuard guard(logits);
  const at::Tensor costs =
      logits.new_empty({logits.size(0), logits.size(1), logits.size(2), truth.size(1)}, call.compute_type);
  if (costs.numel() == 0) return costs;
  const at::Tensor used = counts ? counts->to(at::kLong).contiguous() : at::Tensor();
  with_accumulation_type(call.compute_type, [&](auto zero) {
    using T = decltype(zero);
    const DetrBatch<T> batch = call.for_kernels<T>();
    launch_detr_costs<T>(guard.stream(),
                         {batch, dtype_of(call.logits), call.options, counts ? used.const_data_ptr<int64_t>() : nullptr,
                          costs.mutable_data_ptr<T>()});
  });
  return costs;
}

// Launches the kernels, once `add_outputs(problem)` has said what they are to write.
template <typename T, typename AddOutputs>
void run(const DeviceGuard& guard, DetrLossCall& call, const at::Tensor& matches, AddOutputs add_outputs) {
  DetrLosses<T> problem{};
  problem.batch = call.for_kernels<T>();
  problem.logit_type = dtype_of(call.logits), problem.options = call.options;
  const at::Tensor dense = matches.to(at::kLong).contiguous(),
                   owners = dense.new_full({problem.batch.all_queries()}, -1);
  problem.matches = dense.const_data_ptr<int64_t>();
  problem.owners = static_cast<unsigned long long*>(owners.mutable_data_ptr());
  add_outputs(problem);
  launch_detr_losses(guard.stream(), problem);
}

at::Tensor losses(const at::Tensor& logits, const at::Tensor& boxes, const at::Tensor& truth, const at::Tensor& labels,
                  const at::Tensor& matches, std::string_view class_loss, double alpha, double gamma, bool detach_focus,
                  double background_weight, double eps) {
  DetrLossCall call(logits, boxes, truth, labels, matches, class_loss, alpha, gamma, detach_focus, background_weight,
                    eps);
  const DeviceGuard guard(logits);
  const at::Tensor terms =
      logits.new_empty({logits.size(0), kDetrTerms, logits.size(1) * logits.size(2)}, call.compute_type);
  with_accumulation_type(call.compute_type, [&](auto zero) {
    using T = decltype(zero);
    run<T>(guard, call, matches, [&](DetrLosses<T>& problem) { problem.terms = terms.mutable_data_ptr<T>(); });
  });
  return terms.sum(2);
}

std::vector<at::Tensor> backward(const at::Tensor& grad, const at::Tensor& logits, const at::Tensor& boxes,
                                 const at::Tensor& truth, const at::Tensor& labels, const at::Tensor& matches,
                                 std::string_view class_loss, double alpha, double gamma, bool detach_focus,
                                 double background_weight, double eps, std::array<bool, 2> needed) {
  DetrLossCall call(logits, boxes, truth, labels, matches, class_loss, alpha, gamma, detach_focus, background_weight,
                    eps);
  call.check_upstream(grad);
  const DeviceGuard guard(logits);
  const at::Tensor upstream = grad.to(call.compute_type).contiguous();
  at::Tensor of_logits, of_boxes;
  with_accumulation_type(call.compute_type, [&](auto zero) {
    using T = decltype(zero);
    run<T>(guard, call, matches, [&](DetrLosses<T>& problem) {
      problem.upstream = upstream.const_data_ptr<T>();
      if (needed[0]) of_logits = call.logits.new_empty(logits.sizes());
      if (needed[1]) of_boxes = call.boxes.new_empty(boxes.sizes());
      problem.logit_gradient = needed[0] ? of_logits.mutable_data_ptr() : nullptr;
      problem.box_gradient = needed[1] ? of_boxes.mutable_data_ptr<T>() : nullptr;
    });
  });
  std::vector<at::Tensor> found;
  if (needed[0]) found.push_back(of_logits.to(logits.scalar_type()));
  if (needed[1]) found.push_back(of_boxes.to(boxes.scalar_type()));
  return found;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("detr_matching_cost", TORCH_FN(matching_cost));
  m.impl("detr_losses", TORCH_FN(losses));
  m.impl("_detr_losses_backward", TORCH_FN(backward));
}

}  // namespace mylib::cuda
