#include "cuda/sampling/ms_deform_attn.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/sort.h>
#include <torch/library.h>

#include <algorithm>

#include "cuda/base/host.h"
#include "ops/sampling/attention_checks.h"

namespace mylib::cuda {
namespace {

// Kernels count the samples of a query and head, and the bytes from one pixel to the next, in 32 bits.
constexpr int64_t kMaxSamples = int64_t{1} << 30, kMaxPixelChannels = int64_t{1} << 28;

// One call's arguments as the kernels read them.
struct Call : checks::AttentionOperands {
  at::Tensor device_shapes, listed_levels;
  AttentionProblem problem;

  Call(Stream stream, const checks::Attention& checked, const at::Tensor& shapes)
      : AttentionOperands(checked.operands()) {
    TORCH_CHECK_VALUE(sizes.points <= kMaxSamples / std::max<int64_t>(sizes.levels, 1) && sizes.levels <= kMaxSamples,
                      "ms_deform_attn: on CUDA, the levels times the points of sampling_locations must be at most ",
                      kMaxSamples, ", got ", sizes.levels, " * ", sizes.points);
    TORCH_CHECK_VALUE(sizes.depth <= kMaxPixelChannels / std::max<int64_t>(sizes.heads, 1),
                      "ms_deform_attn: on CUDA, the heads times the channels of value must be at most ",
                      kMaxPixelChannels, ", got ", sizes.heads, " * ", sizes.depth);
    if (value.stride(1) > kMaxPixelChannels) value = value.contiguous();
    problem = {sizes, {}, dtype_of(value), rows_of(value), locations.const_data_ptr(), weights.const_data_ptr()};

    const auto levels = shapes.is_cpu() ? checked.levels() : std::vector<AttentionLevel>();
    if (shapes.is_cpu() && sizes.levels <= LevelShapes::kFew) {
      for (size_t i = 0; i < levels.size(); ++i) {
        problem.shapes.by_value[2 * i] = levels[i].height;
        problem.shapes.by_value[2 * i + 1] = levels[i].width;
      }
      return;
    }
    device_shapes = shapes.to(value.device(), at::kLong).contiguous();
    problem.shapes.on_device = device_shapes.const_data_ptr<int64_t>();
    if (sizes.levels <= LevelShapes::kFew) return;
    listed_levels = value.new_empty({sizes.levels, sizeof(AttentionLevel)}, at::kByte);
    auto* listed = static_cast<AttentionLevel*>(listed_levels.mutable_data_ptr());
    launch_attention_levels(stream, problem, listed);
    problem.shapes.listed = listed;
  }
};

// In the dtype of the value, or of its sums.
at::Tensor gradient_of_value(Stream stream, const Call& call, HeadRows grad) {
  if (call.weights.numel() == 0) return call.value.new_zeros(call.value.sizes());
  if (!wants_determinism() && !attention_fits_tiles(call.problem)) {
    const at::Tensor sums = call.weights.new_zeros(call.value.sizes());
    launch_attention_merge(stream, call.problem, grad, sums.mutable_data_ptr());
    return sums;
  }
  const at::Tensor result = call.value.new_empty(call.value.sizes());
  if (!wants_determinism()) {
    launch_attention_tiles(stream, call.problem, grad, result.mutable_data_ptr());
    return result;
  }
  const at::Tensor cells = call.value.new_empty({call.weights.numel()}, at::kLong);
  launch_attention_cells(stream, call.problem, cells.mutable_data_ptr<int64_t>());
  const auto [sorted, samples] = at::sort(cells, /*stable=*/true, /*dim=*/0, /*descending=*/false);
  launch_attention_gather(stream, call.problem, grad, sorted.const_data_ptr<int64_t>(),
                          samples.const_data_ptr<int64_t>(), result.mutable_data_ptr());
  return result;
}

at::Tensor forward(const at::Tensor& value, const at::Tensor& shapes, const at::Tensor& locations,
                   const at::Tensor& weights) {
  const checks::Attention checked(value, shapes, locations, weights);
  const DeviceGuard guard(value);
  const Call call(guard.stream(), checked, shapes);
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
  const Call call(guard.stream(), checked, shapes);
  const at::Tensor upstream = checked.like_value(grad);
  const at::Tensor grad_locations = call.weights.new_empty(locations.sizes());
  const at::Tensor grad_weights = call.weights.new_empty(weights.sizes());
  launch_attention_slopes(guard.stream(), call.problem, call.rows_of(upstream), grad_locations.mutable_data_ptr(),
                          grad_weights.mutable_data_ptr());
  const at::Tensor grad_value = gradient_of_value(guard.stream(), call, call.rows_of(upstream));
  return checked.in_argument_types(grad_value, grad_locations, grad_weights);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("ms_deform_attn", TORCH_FN(forward));
  m.impl("_ms_deform_attn_backward", TORCH_FN(backward));
}

}  // namespace mylib::cuda
