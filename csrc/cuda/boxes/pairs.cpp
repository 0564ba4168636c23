#include "cuda/boxes/pairs.h"

#include "cuda/base/host.h"
#include "ops/boxes/pairs.h"

namespace mylib::cuda {
namespace {

at::Tensor values(const Pairs& pairs, const at::Tensor& like, at::IntArrayRef sizes, at::ScalarType dtype,
                  bool summed) {
  const DeviceGuard guard(like);
  const at::Tensor result = like.new_empty(sizes, dtype);
  launch_pair_values(guard.stream(), pairs, like.scalar_type() == at::kDouble, result.mutable_data_ptr(),
                     dtype == at::kDouble);
  return summed ? result.sum(at::kDouble) : result;
}

void gradient(const Pairs& pairs, const at::Tensor& like, const PairGradient& wanted) {
  const DeviceGuard guard(like);
  launch_pair_gradient(guard.stream(), pairs, like.scalar_type() == at::kDouble, wanted);
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  register_pair_kernels(m, {values, gradient});
}

}  // namespace mylib::cuda
