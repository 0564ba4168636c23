#include "cuda/assign/dynamic_k_assign.h"

#include <torch/library.h>

#include "cuda/base/tensors.h"
#include "ops/assign/dynamic_k_call.h"

namespace mylib::cuda {
namespace {

std::tuple<at::Tensor, at::Tensor> assign(DynamicKCall& call, at::ScalarType dtype) {
  const DeviceGuard guard(call.scores);
  const at::Tensor matches = call.scores.new_empty(call.scores.sizes().slice(0, 2), at::kLong);
  const at::Tensor ious = matches.new_empty(matches.sizes(), dtype);
  with_accumulation_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const DeviceArray<T> backgrounds(matches, matches.numel());
    const DeviceArray<unsigned long long> claims(matches, matches.numel());
    launch_dynamic_assignment<T>(guard.stream(), {call.for_kernels<T>(), backgrounds.data(), claims.data(),
                                                  matches.mutable_data_ptr<int64_t>(), ious.mutable_data_ptr<T>()});
  });
  return {matches, ious};
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, CUDA, m) {
  m.impl("dynamic_k_assign", &dynamic_k_kernel<assign>);
}

}  // namespace mylib::cuda
