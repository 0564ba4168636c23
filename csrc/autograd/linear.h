// The rule for an operator that is linear in its differentiable inputs, and for its backward, which is its transpose.
// Each is its own tangent and the other's gradient, so the pair has derivatives of every order.
//
// A Map is a state (see state.h) with two members that call operators. Undefined tensors stand for zeros, and at least
// one is defined.
//   Tensors apply(const Tensors& inputs) const;
//   Tensors transpose(const Tensors& grads, const std::vector<bool>& needed) const;
#pragma once

#include <algorithm>

#include "autograd/node.h"
#include "autograd/state.h"
#include "autograd/tensor_lists.h"

namespace mylib::autograd {
namespace detail {

template <typename Map>
struct Transposed {
  Map map;
  int64_t map_inputs;

  auto fields() { return std::tie(map, map_inputs); }
  Tensors apply(const Tensors& grads) const { return map.transpose(grads, std::vector<bool>(map_inputs, true)); }
  Tensors transpose(const Tensors& inputs, const std::vector<bool>&) const { return map.apply(inputs); }
};

template <typename Map>
struct LinearCall {
  Map map;
  int64_t inputs;

  auto fields() { return std::tie(map, inputs); }

  static Tensors gradient(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
    const auto call = restore<LinearCall>(saved);
    const auto end = needed.begin() + call.inputs;
    Tensors results = std::find(needed.begin(), end, true) != end ? call.map.transpose(grads, needed) : Tensors();
    results.resize(needed.size());
    return results;
  }
};

}  // namespace detail

// Gives their derivatives to the `outputs` that the map `describe()` makes of `inputs`. `describe` is called only if
// one is wanted. `bystanders` get no gradient, but the outputs require one if they do.
template <typename Describe>
void derive_linear(const char* name, at::TensorList inputs, at::TensorList outputs, const Describe& describe,
                   at::TensorList bystanders = {}) {
  using Call = detail::LinearCall<decltype(describe())>;
  if (needs_graph(inputs) || needs_graph(bystanders)) {
    record(name, Call::gradient, joined(inputs, bystanders), outputs, save(Call{describe(), int64_t(inputs.size())}));
  }
  if (any_tangent(inputs)) {
    const Tensors tangents = describe().apply(each(tangent_of, inputs));
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (tangents[i].defined()) set_tangent(outputs[i], tangents[i]);
    }
  }
}

// The same for the `outputs` that the map's transpose makes of `grads`.
template <typename Describe>
void derive_transposed(const char* name, at::TensorList grads, at::TensorList outputs, const Describe& describe) {
  using Transposed = detail::Transposed<decltype(describe())>;
  derive_linear(name, grads, outputs, [&] { return Transposed{describe(), int64_t(outputs.size())}; });
}

}  // namespace mylib::autograd
