#include "cuda/boxes/focal_loss.h"

#include <torch/library.h>

#include "cuda/base/host.h"
#include "ops/base/upstream.h"
#include "ops/boxes/focal_loss.h"

namespace mylib::cuda {
namespace {

using at::Tensor;

FocalArray array_of(const Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor)};
}

class FocalRunner {
 public:
  explicit FocalRunner(const FocalCall& call)
      : call_(call),
        guard_(call.inputs),
        layout_(call),
        logits_(layout_.readable(call.inputs)),
        targets_(layout_.readable(call.targets)),
        problem_{call.options, logits_.numel(), call.compute_type() == at::kDouble, array_of(logits_),
                 array_of(targets_)} {
    if (!call.alpha.defined()) return;
    problem_.alpha = read_option(call.alpha, FocalCall::check_alpha, alphas_);
    problem_.gamma = read_option(call.gamma, FocalCall::check_gamma, gammas_);
  }

  Tensor losses() {
    if (call_.is_reduced()) {
      const Tensor sums = logits_.new_empty({focal_blocks(problem_.count)}, at::kDouble);
      launch_focal_loss(guard_.stream(), problem_, sums.mutable_data_ptr<double>());
      return sums.sum().mul(call_.scale()).to(call_.compute_type());
    }
    const Tensor losses = new_output(call_.loss_type);
    launch_focal_loss(guard_.stream(), problem_, nullptr);
    return losses;
  }

  std::vector<Tensor> gradients(const Tensor& grad, c10::ArrayRef<bool> needed) {
    call_.check_upstream(grad);
    const Tensor upstream = layout_.readable(without_repeats(grad));
    problem_.upstream = array_of(upstream);
    problem_.upstream_stride = upstream.dim() == 0 ? 0 : 1;
    problem_.scale = call_.scale();
    std::vector<Tensor> found;
    for (size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i]) continue;
      const FocalPart part = kFocalGradients[i];
      const Tensor& variable = call_.variable(part);
      const Tensor& dense = part == FocalPart::kLogitGradient ? logits_ : targets_;
      const Tensor gradient = new_output(is_of_option(part) ? call_.compute_type() : dense.scalar_type());
      launch_focal_gradient(guard_.stream(), problem_, part);
      found.push_back(is_of_option(part)
                          ? variable.new_empty(variable.sizes()).copy_(gradient.sum_to_size(variable.sizes()))
                          : gradient.to(variable.scalar_type()));
    }
    return found;
  }

 private:
  // A scalar on the CPU goes to the device as a kernel's argument, since a copy would wait.
  FocalOptionList read_option(const Tensor& option, void (*check)(double), Tensor& kept) const {
    const bool on_host = option.device() != logits_.device();
    if (on_host) check(option.item<double>());
    const FocalLayout::Repeating list =
        layout_.repeating(on_host ? logits_.new_full({}, option.item<double>(), at::kDouble) : option, at::kDouble);
    kept = list.values;
    return {kept.const_data_ptr<double>(), kept.numel(), list.run};
  }

  Tensor new_output(at::ScalarType dtype) {
    const Tensor output = logits_.new_empty_strided(logits_.sizes(), layout_.strides(), dtype);
    problem_.output = array_of(output);
    return output;
  }

  const FocalCall& call_;
  const DeviceGuard guard_;
  const FocalLayout layout_;
  const Tensor logits_, targets_;
  Tensor alphas_, gammas_;
  FocalProblem problem_;
};

template <typename Option>
Tensor forward(const Tensor& inputs, const Tensor& targets, Option alpha, Option gamma, std::string_view reduction) {
  return FocalRunner(FocalCall(inputs, targets, alpha, gamma, reduction)).losses();
}

template <typename Option, size_t kVariables>
std::vector<Tensor> backward(const Tensor& grad, const Tensor& inputs, const Tensor& targets, Option alpha,
                             Option gamma, std::string_view reduction, std::array<bool, kVariables> needed) {
  return FocalRunner(FocalCall(inputs, targets, alpha, gamma, reduction)).gradients(grad, needed);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("sigmoid_focal_loss", &forward<double>);
  m.impl("_sigmoid_focal_loss_backward", &backward<double, 2>);
  m.impl("_broadcast_focal_loss", &forward<const Tensor&>);
  m.impl("_broadcast_focal_loss_backward", &backward<const Tensor&, 4>);
}

}  // namespace mylib::cuda
