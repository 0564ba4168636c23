#include "autograd/rules.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <algorithm>

#include "autograd/node.h"

namespace mylib::autograd {
namespace {

using torch::jit::Stack;

void call_below_autograd(const c10::OperatorHandle& op, Stack* stack) {
  below_autograd([&] { op.callBoxed(stack); });
}

std::optional<c10::OperatorHandle> find(const std::string& name) {
  return c10::Dispatcher::singleton().findSchema({name, ""});
}

std::string short_name(const c10::OperatorHandle& op) {
  return op.operator_name().name.substr(sizeof("mylib::") - 1);
}

// A call of an operator, as the backward needs it.
struct Call {
  c10::OperatorHandle op;
  std::vector<int64_t> variables;  // the positions of the arguments that get a gradient
  Stack arguments;

  // Where `save` put an argument. Any other value is the length of a list of sizes.
  enum Place : int64_t { kConstant = -3, kTensor, kSize };

  bool is_variable(int64_t position) const { return std::count(variables.begin(), variables.end(), position); }

  void detach_constants() {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].isTensor() || is_variable(i)) continue;
      const at::Tensor& tensor = arguments[i].toTensor();
      if (tensor.defined() && (tensor.requires_grad() || tangent_of(tensor).defined())) arguments[i] = tensor.detach();
    }
  }

  // Compiled autograd swaps tensors and sizes for placeholders, so they are kept apart from the constants.
  Saved save() const {
    Saved saved;
    std::vector<int64_t> places;
    for (const c10::IValue& argument : arguments) {
      if (argument.isTensor()) {
        places.push_back(kTensor);
        saved.tensors.push_back(argument.toTensor());
      } else if (argument.isSymInt()) {
        places.push_back(kSize);
        saved.sizes.push_back(argument.toSymInt());
      } else if (argument.isSymIntList()) {
        const std::vector<c10::SymInt> sizes = argument.toSymIntVector();
        places.push_back(sizes.size());
        saved.sizes.insert(saved.sizes.end(), sizes.begin(), sizes.end());
      } else {
        places.push_back(kConstant);
        saved.constants.push_back(argument);
      }
    }
    saved.constants.insert(saved.constants.begin(), {op.operator_name().name, variables, places});
    return saved;
  }

  static Call restore(const Saved& saved) {
    auto constant = saved.constants.begin();
    auto tensor = saved.tensors.begin();
    auto size = saved.sizes.begin();
    Call call{*find(constant++->toStringRef()), constant++->toIntVector(), {}};
    for (const int64_t place : constant++->toIntVector()) {
      if (place == kConstant) {
        call.arguments.push_back(*constant++);
      } else if (place == kTensor) {
        call.arguments.emplace_back(*tensor++);
      } else if (place == kSize) {
        call.arguments.emplace_back(*size++);
      } else {
        call.arguments.emplace_back(std::vector<c10::SymInt>(size, size + place));
        size += place;
      }
    }
    return call;
  }
};

Tensors gradients_by_kernel(const c10::OperatorHandle& backward, Call call, const at::Tensor& grad,
                            const std::vector<bool>& needed) {
  call.arguments.insert(call.arguments.begin(), grad);
  call.arguments.emplace_back(needed);
  call_below_autograd(backward, &call.arguments);
  return call.arguments[0].toTensorVector();
}

Tensors gradients_by_definition(Call call, const at::Tensor& grad, const std::vector<bool>& needed) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode recording(true);
  Tensors wanted;
  for (size_t i = 0; i < needed.size(); ++i) {
    c10::IValue& argument = call.arguments[call.variables[i]];
    // Each gets a node of its own, or a tensor that is passed twice would have its gradient counted twice.
    argument = create_graph ? argument.toTensor().alias() : argument.toTensor().detach().requires_grad_(needed[i]);
    if (needed[i]) wanted.push_back(argument.toTensor());
  }
  const at::Tensor result = by_definition(call.op, std::move(call.arguments));
  if (!result.requires_grad()) return Tensors(wanted.size());
  return torch::autograd::grad({result}, wanted, {grad}, create_graph, create_graph, /*allow_unused=*/true);
}

Tensors gradients(const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
  constexpr c10::DispatchKeySet kBatched({c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched});
  Tensors all(needed.size());
  if (std::none_of(needed.begin(), needed.end(), [](bool flag) { return flag; })) return all;
  const at::Tensor& grad = grads[0];
  Call call = Call::restore(saved);
  const std::string name = short_name(call.op);
  const auto backward = find((name[0] == '_' ? "mylib::" : "mylib::_") + name + "_backward");
  const bool is_plain = !at::GradMode::is_enabled() && !tangent_of(grad).defined() && !grad.key_set().has_any(kBatched);
  const Tensors found = is_plain && backward && has_kernel(*backward, grad.device())
                            ? gradients_by_kernel(*backward, std::move(call), grad, needed)
                            : gradients_by_definition(std::move(call), grad, needed);
  for (size_t i = 0, next = 0; i < all.size(); ++i) {
    if (needed[i]) all[i] = found.at(next++);
  }
  return all;
}

class GradientRule final : public c10::OperatorKernel {
 public:
  explicit GradientRule(std::vector<std::string> names) : names_(std::move(names)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    const auto first = stack->end() - op.schema().arguments().size();
    std::vector<int64_t> variables;
    Tensors inputs;
    for (const std::string& name : names_) {
      variables.push_back(op.schema().argumentIndexWithName(name).value());
      inputs.push_back(first[variables.back()].toTensor());
    }
    const bool forward_mode =
        std::any_of(inputs.begin(), inputs.end(), [](const at::Tensor& input) { return tangent_of(input).defined(); });
    if (!forward_mode && !needs_graph(inputs)) return call_below_autograd(op, stack);

    Call call{op, std::move(variables), Stack(first, stack->end())};
    call.detach_constants();
    // torch.func may run a backward after its tensors have left their graph, too late to record the definition.
    const bool transformed = std::any_of(inputs.begin(), inputs.end(), [](const at::Tensor& input) {
      return input.key_set().has(c10::DispatchKey::FuncTorchGradWrapper);
    });
    if (forward_mode || transformed || !has_kernel(op, inputs[0].device())) {
      stack->erase(first, stack->end());
      stack->emplace_back(by_definition(op, std::move(call.arguments)));
      return;
    }
    call_below_autograd(op, stack);
    const at::Tensor& result = stack->back().toTensor();
    if (result.is_floating_point()) record("MylibOperatorBackward", gradients, inputs, result, call.save());
  }

 private:
  const std::vector<std::string> names_;
};

}  // namespace

torch::CppFunction no_gradient() {
  return torch::CppFunction::makeFromBoxedFunction<&call_below_autograd>();
}

torch::CppFunction gradients_for(std::vector<std::string> arguments) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<GradientRule>(std::move(arguments)));
}

torch::CppFunction not_differentiable() {
  return torch::autograd::autogradNotImplementedFallback();
}

bool has_kernel(const c10::OperatorHandle& op, c10::Device device) {
  return op.hasKernelForDispatchKey(c10::computeDispatchKey(std::nullopt, std::nullopt, device));
}

at::Tensor by_definition(const c10::OperatorHandle& op, Stack arguments) {
  const auto definition = find("mylib_definitions::" + short_name(op));
  TORCH_CHECK_NOT_IMPLEMENTED(definition, short_name(op), ": this derivative or device needs the operator's ",
                              "definition, which is written in Python: import mylib");
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::autocast_dispatch_keyset);
  Stack to_check = arguments;
  op.callBoxedForDispatchKey(c10::DispatchKey::Meta, to_check);
  definition->callBoxed(arguments);
  return arguments[0].toTensor();
}

}  // namespace mylib::autograd
