#include "cuda/assign/anchor_losses.h"

#include <ATen/ops/empty_like.h>

#include "cuda/base/tensors.h"
#include "ops/assign/anchor_loss_call.h"

namespace mylib::cuda {
namespace {

using at::Tensor;

Maps map_for_each_anchor(const Tensor& tensor) {
  return maps_of(tensor.dim() == 4 ? tensor : tensor.unsqueeze(2));
}

// What a pass reads and writes beside the call's arguments. The others are undefined.
struct Pass {
  Tensor losses, upstream = {}, gradient = {}, prototypes_gradient = {};
};

template <typename T>
void run_masks(Stream stream, const AnchorLossCall& call, const AnchorLossProblem<T>& problem, const Pass& pass) {
  const Tensor truth =
      call.masks.is_floating_point() ? call.masks : call.masks.to(call.overlap ? call.dtype : at::kBool);
  const bool lists = pass.prototypes_gradient.defined();
  const DeviceArray<int64_t> positives(truth, lists * problem.targets.count());
  const DeviceArray<int64_t> counts(truth, lists * problem.targets.images);
  const Maps gradient = lists ? maps_of(pass.prototypes_gradient) : Maps{};
  launch_anchor_mask_loss<T>(
      stream, problem,
      {maps_of(call.prototypes), maps_of(truth), call.overlap, gradient, positives.data(), counts.data()});
}

void run(AnchorLossCall& call, const Pass& pass) {
  const DeviceGuard guard(call.predictions);
  with_accumulation_type(call.dtype, [&](auto zero) {
    using T = decltype(zero);
    const AnchorLossProblem<T> problem{call.for_kernels<T>(), map_for_each_anchor(call.predictions),
                                       pass.losses.defined() ? pass.losses.mutable_data_ptr<T>() : nullptr,
                                       pass.upstream.defined() ? pass.upstream.const_data_ptr<T>() : nullptr,
                                       pass.gradient.defined() ? map_for_each_anchor(pass.gradient) : Maps{}};
    switch (call.kind) {
      case AnchorLossCall::kClasses:
        return AnchorLossLaunchers<T>::classes(guard.stream(), problem);
      case AnchorLossCall::kBoxes:
        return AnchorLossLaunchers<T>::boxes(guard.stream(), problem);
      case AnchorLossCall::kDistributions:
        return AnchorLossLaunchers<T>::distributions(guard.stream(), problem);
      case AnchorLossCall::kMasks:
        return run_masks(guard.stream(), call, problem, pass);
    }
  });
}

struct Kernels {
  static Tensor losses(AnchorLossCall& call) {
    const Pass pass{call.predictions.new_empty(call.matches.sizes(), call.dtype)};
    run(call, pass);
    return pass.losses;
  }

  static std::vector<Tensor> gradients(AnchorLossCall& call, const Tensor& grad, c10::ArrayRef<bool> needed) {
    const bool of_masks = call.kind == AnchorLossCall::kMasks;
    Pass pass{{}, grad.contiguous()};
    std::vector<Tensor> found;
    if (of_masks && needed.front()) found.push_back(pass.prototypes_gradient = at::empty_like(call.prototypes));
    if (needed.back()) {
      found.push_back(pass.gradient = at::empty_like(call.predictions));
      if (of_masks || call.kind == AnchorLossCall::kDistributions) pass.gradient.zero_();
    }
    run(call, pass);
    return found;
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  register_anchor_losses<Kernels>(m);
  register_anchor_mask_loss<Kernels>(m);
}

}  // namespace mylib::cuda
