#include "cpu/assign/simd/anchor_losses.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>

#include "cpu/base/pages.h"
#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "ops/assign/anchor_loss_call.h"

namespace mylib::cpu {
namespace {

using at::Tensor;

constexpr int64_t kLeastThreadedElements = 1 << 15;

// Dense, so that a gradient can have the same strides. Half precision is read in place beside float.
Tensor readable_predictions(const AnchorLossCall& call) {
  const Tensor typed = call.dtype == at::kDouble ? call.predictions.to(at::kDouble) : call.predictions;
  const bool has_rows =
      call.kind != AnchorLossCall::kClasses || typed.stride(1) == 1 || (typed.stride(2) == 1 && typed.size(2) > 1);
  return has_rows && typed.is_non_overlapping_and_dense() ? typed : typed.contiguous();
}

// Fills `output` with the losses or, if there is an `upstream`, with the gradient.
void run(AnchorLossCall& call, const Tensor& predictions, const Tensor& upstream, const Tensor& output) {
  with_compute_type(call.dtype, [&](auto zero) {
    using T = decltype(zero);
    AnchorLossProblem<T> problem{call.for_kernels<T>(), predictions.const_data_ptr(), predictions.scalar_type()};
    call.check_values(problem.targets);
    std::copy(predictions.strides().begin(), predictions.strides().end(), problem.strides);
    problem.length = predictions.size(-1);
    if (upstream.defined()) {
      problem.upstream = upstream.const_data_ptr<T>(), problem.gradient = output.mutable_data_ptr();
    } else {
      problem.losses = output.mutable_data_ptr<T>();
    }
    call.kind == AnchorLossCall::kClasses ? map_huge_pages(output) : clear(output);

    const int64_t anchors = problem.targets.anchors, tasks_per_image = ceil_div(anchors, kAnchorsPerLossTask);
    const auto run_task = [&](int64_t task) {
      const int64_t first = task % tasks_per_image * kAnchorsPerLossTask;
      with_isa([&](auto isa) {
        using Kernels = AnchorLossKernels<isa(), T>;
        const auto kernel = call.kind == AnchorLossCall::kClasses ? Kernels::classes
                            : call.kind == AnchorLossCall::kBoxes ? Kernels::boxes
                                                                  : Kernels::distributions;
        kernel(problem, task / tasks_per_image, first, std::min(kAnchorsPerLossTask, anchors - first));
      });
    };
    parallel_stretches(problem.targets.images * tasks_per_image, run_task,
                       predictions.numel() >= kLeastThreadedElements);
  });
}

struct Kernels {
  static Tensor losses(AnchorLossCall& call) {
    const Tensor result = empty_output(call.matches.sizes(), call.dtype);
    run(call, readable_predictions(call), {}, result);
    return result;
  }

  static std::vector<Tensor> gradients(AnchorLossCall& call, const Tensor& grad, c10::ArrayRef<bool>) {
    const Tensor predictions = readable_predictions(call);
    const Tensor result = empty_output(predictions.sizes(), predictions.scalar_type());
    result.unsafeGetTensorImpl()->set_sizes_and_strides(predictions.sizes(), predictions.strides());
    run(call, predictions, grad.contiguous(), result);
    return {predictions.is_same(call.predictions) ? result : at::empty_like(call.predictions).copy_(result)};
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  register_anchor_losses<Kernels>(m);
}

}  // namespace mylib::cpu
