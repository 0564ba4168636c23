// What an operator's autograd rule is written with. A rule calls `below_autograd`, then `record` if `needs_graph`,
// then `set_tangent` if an input has a tangent. Its backward function calls registered operators only, so that it
// can be traced from shapes alone and differentiated again.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <utility>
#include <vector>

namespace mylib::autograd {

using Tensors = std::vector<at::Tensor>;

// What the forward leaves for the backward.
struct Saved {
  Tensors tensors = {};                     // inputs, outputs or others; any may be undefined
  std::vector<c10::SymInt> sizes = {};      // whatever may be symbolic
  std::vector<c10::IValue> constants = {};  // plain numbers, flags and lists of them
};

// Maps a gradient for each output to one for each input; an input that is not `needed` may get an undefined one.
// It is not called when every incoming gradient is undefined.
using Backward = Tensors (*)(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed);

// Calls a public or private operator function, which this time reaches the device's kernel.
template <typename Function, typename... Args>
auto below_autograd(Function&& function, Args&&... args) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  return function(std::forward<Args>(args)...);
}

// `inputs` are the differentiable arguments, here and in `record`. An absent one is an undefined tensor.
bool needs_graph(at::TensorList inputs);

// Makes `backward` the gradient function of `outputs`. `name` is a literal, such as "RoiAlignBackward".
void record(const char* name, Backward backward, at::TensorList inputs, at::TensorList outputs, Saved saved);

// The forward-mode tangent, or an undefined tensor.
at::Tensor tangent_of(const at::Tensor& tensor);

// The tensor without its tangent. Tangent formulas must use this, or they would differentiate themselves forever.
at::Tensor primal_of(const at::Tensor& tensor);

void set_tangent(const at::Tensor& output, const at::Tensor& tangent);

}  // namespace mylib::autograd
