#include "cuda/sampling/ms_deform_attn.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/sort.h>
#include <torch/library.h>

#include "cuda/base/host.h"
#include "ops/sampling/attention_checks.h"

namespace mylib::cuda {
namespace {

// One call's arguments as the kernels read them.
struct Call : checks::AttentionOperands {
  at::Tensor device_shapes;
  AttentionProblem problem;

  Call(const checks::Attention& checked, const at::Tensor& shapes)
      : AttentionOperands(checked.operands()),
        problem{sizes, {}, dtype_of(value), rows_of(value), locations.const_data_ptr(), weights.const_data_ptr()} {
    const auto levels = shapes.is_cpu() ? checked.levels() : std::vector<AttentionLevel>();
    if (shapes.is_cpu() && sizes.levels <= LevelShapes::kMostByValue) {
      for (size_t i = 0; i < levels.size(); ++i) {
        problem.shapes.by_value[2 * i] = levels[i].height;
        problem.shapes.by_value[2 * i + 1] = levels[i].width;
      }
    } else {
      device_shapes = shapes.to(value.device(), at::kLong).contiguous();
      problem.shapes.on_device = device_shapes.const_data_ptr<int64_t>();
    }
  }
};

at::Tensor forward(const at::Tensor& value, const at::Tensor& shapes, const at::Tensor& locations,
                   const at::Tensor& weights) {
  const checks::Attention checked(value, shapes, locations, weights);
  const DeviceGuard guard(value);
  const Call call(checked, shapes);
  const at::Tensor output = at::empty_symint(checked.output_shape(), call.value.options());
  launch_attention(guard.stream(), call.problem, call.rows_of(output));
  return output.to(value.scalar_type());
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> backward(const at::Tensor& grad, const at::Tensor& value,
                                                        const at::Tensor& shapes, const at::Tensor& locations,
                                                        const at::Tensor& weights) {
  const checks::Attention checked(value, shapes, locations, weights);
  checked.check_grad(grad);
  const DeviceGuard guard(value);
  const Call call(checked, shapes);
  const at::Tensor upstream = checked.like_value(grad);
  const auto gradient_of = [&](const at::Tensor& tensor) { return at::empty(tensor.sizes(), call.weights.options()); };
  const at::Tensor grad_value = gradient_of(value), grad_locations = gradient_of(locations),
                   grad_weights = gradient_of(weights);
  const AttentionGradients gradients{grad_value.mutable_data_ptr(), grad_locations.mutable_data_ptr(),
                                     grad_weights.mutable_data_ptr()};
  if (wants_determinism() && weights.numel() > 0) {
    const at::Tensor cells = at::empty({weights.numel()}, weights.options().dtype(at::kLong));
    launch_attention_backward(guard.stream(), call.problem, call.rows_of(upstream), gradients,
                              cells.mutable_data_ptr<int64_t>());
    const auto [sorted, samples] = at::sort(cells, /*stable=*/true, /*dim=*/0, /*descending=*/false);
    launch_attention_gather(guard.stream(), call.problem, call.rows_of(upstream), sorted.const_data_ptr<int64_t>(),
                            samples.const_data_ptr<int64_t>(), gradients.value);
  } else {
    grad_value.zero_();
    launch_attention_backward(guard.stream(), call.problem, call.rows_of(upstream), gradients, nullptr);
  }
  return checked.in_argument_types(grad_value, grad_locations, grad_weights);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("ms_deform_attn", TORCH_FN(forward));
  m.impl("_ms_deform_attn_backward", TORCH_FN(backward));
}

}  // namespace mylib::cuda
