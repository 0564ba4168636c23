// Each image's positive anchors are listed, and go through the kernels of assembled_mask_loss, which read the true
// masks in place. Threads share an image, so scratch is that of one image.
#include <ATen/ops/empty_like.h>
#include <ATen/ops/tensor.h>

#include "cpu/masks/loss_plan.h"
#include "ops/assign/anchor_loss_call.h"

namespace mylib::cpu {
namespace {

using at::Tensor;

// Calls `body(image, anchors, plan)` for each image that has positive anchors.
template <typename T, typename Body>
void for_each_image(const AnchorLossCall& call, const AnchorTargets<T>& targets, Body body) {
  call.check_values(targets);
  // Instance masks that the kernels cannot read are converted once, not for each image.
  const Tensor masks = call.overlap ? call.masks : LossPlan<T>::readable_targets(call.masks);
  for (int64_t image = 0; image < targets.images; ++image) {
    std::vector<int64_t> anchors, instances;
    std::vector<Window> windows;
    for (int64_t anchor = 0, at = image * targets.anchors; anchor < targets.anchors; ++anchor, ++at) {
      if (!targets.is_positive(at)) continue;
      anchors.push_back(anchor), instances.push_back(targets.label_of(at));
      windows.push_back(targets.window_of(at, masks.size(1), masks.size(2)));
    }
    if (anchors.empty()) continue;
    const Tensor rows = at::tensor(anchors, at::kLong);
    const Tensor truth = call.overlap ? masks.narrow(0, image, 1).to(call.dtype).contiguous() : masks;
    body(image, rows,
         LossPlan<T>(call.prototypes[image], call.predictions[image].index_select(0, rows), truth, std::move(windows),
                     {instances.data(), call.overlap}));
  }
}

struct Kernels {
  static Tensor losses(AnchorLossCall& call) {
    const Tensor result = empty_output(call.matches.sizes(), call.dtype).zero_();
    with_compute_type(call.dtype, [&](auto zero) {
      using T = decltype(zero);
      const AnchorTargets<T> targets = call.for_kernels<T>();
      for_each_image(call, targets, [&](int64_t image, const Tensor& anchors, const LossPlan<T>& plan) {
        const Tensor sums = plan.losses();
        for (int64_t i = 0; i < anchors.numel(); ++i) {
          const int64_t at = image * targets.anchors + anchors.const_data_ptr<int64_t>()[i];
          result.mutable_data_ptr<T>()[at] = targets.over_area(sums.const_data_ptr<T>()[i], at);
        }
      });
    });
    return result;
  }

  static std::vector<Tensor> gradients(AnchorLossCall& call, const Tensor& grad, c10::ArrayRef<bool> needed) {
    std::vector<Tensor> results;
    if (needed[0]) results.push_back(at::empty_like(call.prototypes));
    if (needed[1]) results.push_back(at::empty_like(call.predictions));
    for (const Tensor& result : results) clear(result);
    const Tensor upstream = grad.contiguous();
    with_compute_type(call.dtype, [&](auto zero) {
      using T = decltype(zero);
      const AnchorTargets<T> targets = call.for_kernels<T>();
      for_each_image(call, targets, [&](int64_t image, const Tensor& anchors, const LossPlan<T>& plan) {
        std::vector<T> scales(anchors.numel());
        for (size_t i = 0; i < scales.size(); ++i) {
          const int64_t at = image * targets.anchors + anchors.const_data_ptr<int64_t>()[i];
          scales[i] = targets.over_area(upstream.const_data_ptr<T>()[at], at);
        }
        const std::vector<Tensor> found =
            plan.gradients(scales.data(), call.dtype, call.predictions.scalar_type(), {needed[0], needed[1]});
        if (needed[0]) results.front()[image].copy_(found.front());
        if (needed[1]) results.back()[image].index_copy_(0, anchors, found.back());
      });
    });
    return results;
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  register_anchor_mask_loss<Kernels>(m);
}

}  // namespace mylib::cpu
