// Deformable attention is cut into tasks by image and head, and simd/ms_deform_attn.cpp runs them. A backward task owns
// its levels of one head, so the value's gradient needs no atomics.
#include "mylib/ms_deform_attn.h"

#include <torch/library.h>

#include <algorithm>
#include <numeric>

#include "cpu/base/parallel.h"
#include "cpu/base/tensors.h"
#include "cpu/sampling/simd/ms_deform_attn.h"
#include "ops/sampling/attention_checks.h"

namespace mylib::cpu {
namespace {

constexpr int64_t kChannelsPerSample = 16;  // that can be read in the time that locating it takes

struct Call : checks::AttentionOperands {
  std::vector<AttentionLevel> levels;

  explicit Call(const checks::Attention& checked) : AttentionOperands(checked.operands()), levels(checked.levels()) {}

  bool has_work() const { return weights.numel() > 0 && sizes.depth > 0; }

  // Runs `worker(kernels, problem, tasks)` on each thread. Heads are cut, into at most `most_parts`, only as far as the
  // threads need it, since each part of a head costs a pass over its pixels or its queries.
  template <typename Worker>
  void run(int64_t most_parts, Worker worker) const {
    const bool threaded = weights.numel() * (sizes.depth + kChannelsPerSample) + value.numel() / 8 >= 1 << 15;
    const int64_t heads = sizes.batch * sizes.heads, threads = threaded ? thread_count() : 1;
    const int64_t parts = heads >= 4 * threads ? 1 : std::min(threads / std::gcd(heads, threads), most_parts);
    with_compute_type(weights.scalar_type(), [&](auto element) {
      using T = decltype(element);
      const AttentionProblem<T> problem{sizes,
                                        levels.data(),
                                        value.scalar_type(),
                                        rows_of(value),
                                        locations.const_data_ptr<T>(),
                                        weights.const_data_ptr<T>(),
                                        parts};
      const auto work = [&](TaskQueue& tasks) {
        with_isa([&](auto isa) { worker(AttentionKernels<isa(), T>{}, problem, tasks); });
      };
      parallel_workers(heads * parts, work, threaded);
    });
  }
};

at::Tensor forward(const at::Tensor& value, const at::Tensor& shapes, const at::Tensor& locations,
                   const at::Tensor& weights) {
  const checks::Attention checked(value, shapes, locations, weights);
  const Call call(checked);
  const at::Tensor output = empty_output(C10_AS_INTARRAYREF_SLOW(checked.output_shape()), call.value.scalar_type());
  if (call.has_work()) {
    const HeadRows rows = call.rows_of(output);
    call.run(call.sizes.queries,
             [&](auto kernels, auto& problem, auto& tasks) { kernels.forward(problem, rows, tasks); });
  } else {
    output.zero_();
  }
  return output.to(value.scalar_type());
}

ops::detail::AttentionGradients backward(const at::Tensor& grad, const at::Tensor& value, const at::Tensor& shapes,
                                         const at::Tensor& locations, const at::Tensor& weights) {
  const checks::Attention checked(value, shapes, locations, weights);
  checked.check_grad(grad);
  const Call call(checked);
  const auto gradient_of = [&](const at::Tensor& tensor) {
    const at::Tensor gradient = empty_output(tensor.sizes(), tensor.scalar_type());
    return call.has_work() ? gradient : gradient.zero_();
  };
  const at::Tensor upstream = checked.like_value(grad), grad_value = gradient_of(call.value);
  const at::Tensor grad_locations = gradient_of(call.locations), grad_weights = gradient_of(call.weights);
  if (call.has_work()) {
    call.run(call.sizes.levels, [&](auto kernels, auto& problem, auto& tasks) {
      using T = std::decay_t<decltype(*problem.weights)>;
      kernels.backward(problem, call.rows_of(upstream), call.rows_of(grad_value), grad_locations.mutable_data_ptr<T>(),
                       grad_weights.mutable_data_ptr<T>(), tasks);
    });
  }
  return checked.in_argument_types(grad_value, grad_locations, grad_weights);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CPU, m) {
  m.impl("ms_deform_attn", TORCH_FN(forward));
  m.impl("_ms_deform_attn_backward", TORCH_FN(backward));
}

}  // namespace mylib::cpu
