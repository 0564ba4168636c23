// Helpers for the tensor side of a CUDA operator.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "cuda/base/runtime.h"
#include "cuda/base/types.h"

namespace mylib::cuda {

// Makes a tensor's device current for the guard's lifetime.
class DeviceGuard {
 public:
  explicit DeviceGuard(const at::Tensor& tensor) : guard_(tensor.device()) {}

  Stream stream() const { return detail::current_stream(); }

  // Waits for the stream and reads one element. Allowed once in a call, and only to learn an output's size.
  template <typename T>
  T read_back(const T* on_device) const {
    T value;
    detail::copy_to_host(&value, on_device, sizeof(T));
    return value;
  }

 private:
  c10::DeviceGuard guard_;
};

// Whether torch.use_deterministic_algorithms(True) is in force.
inline bool wants_determinism() {
  return at::globalContext().deterministicAlgorithms();
}

inline Dtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble:
      return Dtype::Float64;
    case at::kFloat:
      return Dtype::Float32;
    case at::kHalf:
      return Dtype::Float16;
    case at::kBFloat16:
      return Dtype::BFloat16;
    case at::kLong:
      return Dtype::Int64;
    case at::kInt:
      return Dtype::Int32;
    case at::kShort:
      return Dtype::Int16;
    case at::kChar:
      return Dtype::Int8;
    case at::kByte:
      return Dtype::UInt8;
    case at::kBool:
      return Dtype::Bool;
    default:
      TORCH_CHECK_TYPE(false, "mylib has no CUDA kernels for tensors of dtype ", tensor.scalar_type());
  }
}

// The dtype of coordinates and sums for a floating tensor: Acc<T> on the kernel's side.
inline at::ScalarType accumulation_type(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

}  // namespace mylib::cuda
