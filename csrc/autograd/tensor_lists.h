// Lists of tangents or gradients, in which an undefined tensor stands for zeros.
#pragma once

#include <algorithm>

#include "autograd/node.h"

namespace mylib::autograd {

inline Tensors each(at::Tensor (*function)(const at::Tensor&), at::TensorList tensors) {
  Tensors results(tensors.size());
  std::transform(tensors.begin(), tensors.end(), results.begin(), function);
  return results;
}

inline bool any_tangent(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), [](const at::Tensor& each) { return tangent_of(each).defined(); });
}

inline Tensors joined(at::TensorList first, at::TensorList second) {
  Tensors all = first.vec();
  all.insert(all.end(), second.begin(), second.end());
  return all;
}

inline void add_to(at::Tensor& sum, const at::Tensor& term) {
  if (term.defined()) sum = sum.defined() ? sum.add(term) : term;
}

}  // namespace mylib::autograd
