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

using at::Tensor;

// Tasks are fixed by the size alone, so that a sum has the same bits on any number of threads. Long ones keep two
// threads from faulting the same huge page in.
constexpr int64_t kShortestTask = 8192, kLongestTask = 1 << 19, kTasksWanted = 64;

FocalArray array_of(const Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.scalar_type()};
}

// Sums a dense tensor along `dim`, which it keeps. torch's own sum rounds by the number of threads.
Tensor ordered_sum(const Tensor& dense, int64_t dim) {
  constexpr int64_t kColumns = 256;
  const int64_t length = dense.size(dim), inner = dense.stride(dim), pieces = ceil_div(inner, kColumns);
  const Tensor sums = dense.narrow(dim, 0, 1).clone();  // in the same order
  with_compute_type(dense.scalar_type(), [&](auto zero) {
    using T = decltype(zero);
    parallel_tasks(sums.numel() / inner * pieces, [&](int64_t task) {
      const int64_t outer = task / pieces, first = task % pieces * kColumns, count = std::min(kColumns, inner - first);
      const T* row = dense.const_data_ptr<T>() + outer * length * inner + first;
      double totals[kColumns];
      std::fill_n(totals, count, 0.0);
      for (int64_t step = 0; step < length; ++step, row += inner) {
        for (int64_t i = 0; i < count; ++i) totals[i] += row[i];
      }
      std::copy_n(totals, count, sums.mutable_data_ptr<T>() + outer * inner + first);
    });
  });
  return sums;
}

// From the gradient of the option as it was broadcast.
Tensor gradient_of_option(Tensor spread, const Tensor& option) {
  if (spread.numel() == 0) return option.new_zeros(option.sizes());
  for (int64_t dim = 0, own = option.dim() - spread.dim(); dim < spread.dim(); ++dim, ++own) {
    if (spread.size(dim) > 1 && (own < 0 || option.size(own) == 1)) spread = ordered_sum(spread, dim);
  }
  return option.new_empty(option.sizes()).copy_(spread.reshape(option.sizes()));
}

class FocalRunner {
 public:
  explicit FocalRunner(const FocalCall& call)
      : call_(call),
        layout_(call),
        logits_(layout_.readable(call.inputs)),
        targets_(layout_.readable(call.targets)),
        problem_{call.options, array_of(logits_), array_of(targets_)} {
    if (!call.alpha.defined()) return;
    problem_.alpha = read_option(call.alpha, FocalCall::check_alpha, alphas_);
    problem_.gamma = read_option(call.gamma, FocalCall::check_gamma, gammas_);
    if (problem_.is_uniform()) problem_.options = focal_options(*problem_.alpha.values, *problem_.gamma.values);
  }

  Tensor losses() {
    if (!call_.is_reduced()) return computed(FocalPart::kLoss, call_.loss_type);
    return at::scalar_tensor(run(FocalPart::kLoss) * call_.scale(), at::kDouble).to(call_.compute_type());
  }

  std::vector<Tensor> gradients(const Tensor& grad, c10::ArrayRef<bool> needed) {
    call_.check_upstream(grad);
    const Tensor upstream = layout_.readable(without_repeats(grad));
    if (upstream.dim() == 0) {
      problem_.scale = upstream.item<double>() * call_.scale();
    } else {
      problem_.upstream = array_of(upstream);
    }
    std::vector<Tensor> found;
    for (size_t i = 0; i < needed.size(); ++i) {
      if (!needed[i]) continue;
      const FocalPart part = kFocalGradients[i];
      const Tensor& variable = call_.variable(part);
      const Tensor& dense = part == FocalPart::kLogitGradient ? logits_ : targets_;
      found.push_back(is_of_option(part) ? gradient_of_option(computed(part, call_.compute_type()), variable)
                                         : computed(part, dense.scalar_type()).to(variable.scalar_type()));
    }
    return found;
  }

 private:
  FocalOptionList read_option(const Tensor& option, void (*check)(double), Tensor& kept) const {
    const FocalLayout::Repeating list = layout_.repeating(option, at::kDouble);
    kept = list.values;
    std::for_each_n(kept.const_data_ptr<double>(), kept.numel(), check);
    return {kept.const_data_ptr<double>(), kept.numel(), list.run};
  }

  Tensor computed(FocalPart part, at::ScalarType dtype) {
    const Tensor result = empty_output(logits_.sizes(), dtype);
    result.unsafeGetTensorImpl()->set_sizes_and_strides(logits_.sizes(), layout_.strides());
    problem_.output = array_of(result);
    run(part);
    return result;
  }

  double run(FocalPart part) const {
    const int64_t count = logits_.numel();
    const int64_t length = std::clamp(round_up(count / kTasksWanted, kShortestTask), kShortestTask, kLongestTask);
    std::vector<double> sums(ceil_div(count, length));
    parallel_stretches(sums.size(), [&](int64_t task) {
      sums[task] = with_compute_type(call_.compute_type(), [&](auto zero) {
        return with_isa([&](auto isa) {
          return FocalKernels<isa(), decltype(zero)>::run(problem_, part, task * length,
                                                          std::min(count, (task + 1) * length));
        });
      });
    });
    return std::accumulate(sums.begin(), sums.end(), 0.0);
  }

  const FocalCall& call_;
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

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("sigmoid_focal_loss", &forward<double>);
  m.impl("_sigmoid_focal_loss_backward", &backward<double, 2>);
  m.impl("_broadcast_focal_loss", &forward<const Tensor&>);
  m.impl("_broadcast_focal_loss_backward", &backward<const Tensor&, 4>);
}

}  // namespace mylib::cpu
