#pragma once

#include <ATen/core/Tensor.h>

namespace mylib::cpu {

// An uninitialised CPU tensor, made without the dispatcher, and on huge pages if it is large.
at::Tensor empty_output(at::IntArrayRef sizes, at::ScalarType dtype,
                        at::MemoryFormat format = at::MemoryFormat::Contiguous);

// Returns `body(T{})`, where T is the type that kernels compute in: double for float64, otherwise float.
template <typename Body>
decltype(auto) with_compute_type(at::ScalarType dtype, Body&& body) {
  if (dtype == at::kDouble) return body(double{});
  return body(float{});
}

}  // namespace mylib::cpu
