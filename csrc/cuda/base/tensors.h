// Tensors as kernels take them.
#pragma once

#include <ATen/core/Tensor.h>

#include "cuda/base/host.h"
#include "cuda/base/maps.h"

namespace mylib::cuda {

inline Maps maps_of(const at::Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()),
          dtype_of(tensor),
          tensor.size(-3),
          static_cast<int32_t>(tensor.size(-2)),
          static_cast<int32_t>(tensor.size(-1)),
          tensor.dim() == 4 ? tensor.stride(0) : 0,
          tensor.stride(-3),
          tensor.stride(-2),
          tensor.stride(-1)};
}

// An uninitialised array of plain structs, on the device of `beside`.
template <typename Element>
class DeviceArray {
 public:
  DeviceArray(const at::Tensor& beside, int64_t count)
      : bytes_(beside.new_empty({count * int64_t{sizeof(Element)}}, at::kByte)) {}

  Element* data() const { return static_cast<Element*>(bytes_.mutable_data_ptr()); }

 private:
  at::Tensor bytes_;
};

// Returns `body(T{})`, where T is the type that kernels compute in.
template <typename Body>
decltype(auto) with_accumulation_type(at::ScalarType dtype, Body&& body) {
  if (dtype == at::kDouble) return body(double{});
  return body(float{});
}

}  // namespace mylib::cuda
