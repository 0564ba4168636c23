#include "cuda/sampling/point_sample.h"

#include <torch/library.h>

#include <array>
#include <vector>

#include "cuda/base/tensors.h"
#include "ops/sampling/point_checks.h"

namespace mylib::cuda {
namespace {

using at::Tensor;

// The points in the type that kernels compute in.
Tensor dense_points(const Tensor& input, const Tensor& points) {
  return points.to(c10::promoteTypes(accumulation_type(input), accumulation_type(points))).contiguous();
}

template <typename T>
PointSamples<T> problem_of(const Tensor& input, const Tensor& points, const Tensor& samples) {
  return {maps_of(input), points.const_data_ptr<T>(), points.size(0), points.size(1), maps_of(samples)};
}

Tensor forward(const Tensor& input, const Tensor& points) {
  const Tensor output = input.new_empty_symint(checks::point_sample(input, points));
  const DeviceGuard guard(input);
  const Tensor where = dense_points(input, points);
  with_accumulation_type(where.scalar_type(), [&](auto element) {
    using T = decltype(element);
    PointLaunchers<T>::forward(guard.stream(), problem_of<T>(input, where, output));
  });
  return output;
}

std::vector<Tensor> backward(const Tensor& grad, const Tensor& input, const Tensor& points,
                             std::array<bool, 2> needed) {
  checks::point_sample_backward(grad, input, points);
  const DeviceGuard guard(input);
  const Tensor where = dense_points(input, points), upstream = grad.contiguous();
  std::vector<Tensor> gradients;
  with_accumulation_type(where.scalar_type(), [&](auto element) {
    using T = decltype(element);
    const PointSamples<T> problem = problem_of<T>(input, where, upstream);
    if (needed[0]) {
      const Tensor result = where.new_zeros(input.sizes());
      PointLaunchers<T>::input_gradient(guard.stream(), problem, wants_determinism(), result.mutable_data_ptr<T>());
      gradients.push_back(result.to(input.scalar_type()));
    }
    if (needed[1]) {
      const Tensor result = where.new_empty(points.sizes());
      PointLaunchers<T>::points_gradient(guard.stream(), problem, result.mutable_data_ptr<T>());
      gradients.push_back(result.to(points.scalar_type()));
    }
  });
  return gradients;
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("point_sample", TORCH_FN(forward));
  m.impl("_point_sample_backward", TORCH_FN(backward));
}

}  // namespace mylib::cuda
