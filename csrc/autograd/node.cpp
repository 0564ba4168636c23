// The one file that touches torch's autograd internals. If those of compiled autograd have changed, the build defines
// MYLIB_WITHOUT_COMPILED_AUTOGRAD, and torch then reports that it cannot compile this node.
#include "autograd/node.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#ifndef MYLIB_WITHOUT_COMPILED_AUTOGRAD
#include <torch/csrc/dynamo/compiled_autograd.h>
#endif

#include <algorithm>
#include <mutex>
#include <string>

namespace mylib::autograd {
namespace {

namespace ta = torch::autograd;
#ifndef MYLIB_WITHOUT_COMPILED_AUTOGRAD
namespace ca = torch::dynamo::autograd;
#endif

class OperatorNode final : public ta::Node {
 public:
  OperatorNode(const char* name, Backward backward, ta::edge_list&& edges)
      : ta::Node(std::move(edges)), name_(name), backward_(backward) {}

  // An output can be saved only once it has this node as its history.
  void save(Saved saved, at::TensorList outputs) {
    for (const at::Tensor& tensor : saved.tensors) {
      const auto is_it = [&](const at::Tensor& output) { return tensor.defined() && tensor.is_same(output); };
      is_output_.push_back(std::any_of(outputs.begin(), outputs.end(), is_it));
      tensors_.emplace_back(tensor, is_output_.back());
    }
    sizes_ = std::move(saved.sizes);
    constants_ = std::move(saved.constants);
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (ta::SavedVariable& tensor : tensors_) tensor.reset_data();
  }

#ifndef MYLIB_WITHOUT_COMPILED_AUTOGRAD
  // The key of compiled autograd's cache.
  void compiled_args(ca::CompiledNodeArgs& args) const override {
    args.collect(name());
    for (size_t i = 0; i < tensors_.size(); ++i) args.collect(tensors_[i], is_output_[i]);
    args.collect(sizes_);
    for (const c10::IValue& constant : constants_) args.collect(constant, /*nested=*/true);
  }

  // Compiled autograd passes placeholders without shapes, so the rule goes into its graph as a function to call later.
  Tensors apply_with_saved(const Tensors& grads, ca::SwapSavedVariables& swap) override {
    swap.before(tensors_);
    swap.before(sizes_);
    const Tensors tensors = unpacked();
    std::vector<c10::IValue> arguments(tensors.begin(), tensors.end());
    arguments.insert(arguments.end(), sizes_.begin(), sizes_.end());
    std::vector<c10::TypePtr> schema(tensors.size(), c10::TensorType::get());
    schema.resize(arguments.size(), c10::SymIntType::get());

    const auto rule = [backward = backward_, constants = constants_, needed = needed_gradients(),
                       count = tensors.size()](const Tensors& grads, const std::vector<c10::IValue>& values) {
      Saved saved{{}, {}, constants};
      for (size_t i = 0; i < count; ++i) saved.tensors.push_back(values[i].toTensor());
      for (size_t i = count; i < values.size(); ++i) saved.sizes.push_back(values[i].toSymInt());
      return run(backward, grads, saved, needed);
    };
    const auto& compiler = ca::getPyCompilerInterface();
    const std::string function =
        compiler->bind_function(swap.get_py_compiler(), name(), rule, schema, /*is_custom_function=*/true);
    const auto edges = ca::get_input_metadata(next_edges());
    Tensors result = compiler->call_function(swap.get_py_compiler(), "apply_functional", function, grads, arguments,
                                             ca::IValuePacker<std::decay_t<decltype(edges)>>::pack(edges));
    swap.after(tensors_);
    swap.after(sizes_);
    return result;
  }
#endif

 private:
  Tensors apply(Tensors&& grads) override {
    return run(backward_, grads, {unpacked(), sizes_, constants_}, needed_gradients());
  }

  static Tensors run(Backward backward, const Tensors& grads, const Saved& saved, const std::vector<bool>& needed) {
    const bool any = std::any_of(grads.begin(), grads.end(), [](const at::Tensor& grad) { return grad.defined(); });
    return any ? backward(grads, saved, needed) : Tensors(needed.size());
  }

  Tensors unpacked() {
    const std::lock_guard<std::mutex> lock(mutex_);
    Tensors tensors;
    for (const ta::SavedVariable& tensor : tensors_) tensors.push_back(tensor.unpack(getptr()));
    return tensors;
  }

  std::vector<bool> needed_gradients() const {
    std::vector<bool> needed(num_outputs());
    for (size_t i = 0; i < needed.size(); ++i) needed[i] = task_should_compute_output(i);
    return needed;
  }

  const char* name_;
  Backward backward_;
  std::vector<ta::SavedVariable> tensors_;
  std::vector<bool> is_output_;
  std::vector<c10::SymInt> sizes_;
  std::vector<c10::IValue> constants_;
};

// Nodes are held by shared_ptr up to torch 2.12, and by intrusive_ptr from 2.13.
template <typename Node, typename... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Args>(args)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Args>(args)...), [](Node* node) { deleteNode(node); });
  }
}

}  // namespace

bool needs_graph(at::TensorList inputs) {
  return ta::compute_requires_grad(inputs);
}

void record(const char* name, Backward backward, at::TensorList inputs, at::TensorList outputs, Saved saved) {
  const auto node = make_node<OperatorNode>(name, backward, ta::collect_next_edges(inputs));
  for (const at::Tensor& output : outputs) ta::set_history(output, node);
  node->save(std::move(saved), outputs);
#if __has_include(<torch/csrc/autograd/node_creation_hook.h>)
  ta::fire_node_creation_hooks(node);
#endif
}

at::Tensor tangent_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor._fw_grad(0) : at::Tensor();
}

at::Tensor primal_of(const at::Tensor& tensor) {
  return tangent_of(tensor).defined() ? tensor._fw_primal(0) : tensor;
}

void set_tangent(const at::Tensor& output, const at::Tensor& tangent) {
  output._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
}

}  // namespace mylib::autograd
