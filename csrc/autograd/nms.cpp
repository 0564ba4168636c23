// Indices, decayed scores and overlaps have no gradient.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "autograd/node.h"

namespace mylib::autograd {
namespace {

// For kernels that call ATen on their floating results, which must not be recorded.
void call_without_gradient(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  below_autograd([&] { op.callBoxed(stack); });
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  for (const char* name : {"nms", "batched_nms", "nms_rotated"}) m.impl(name, torch::CppFunction::makeFallthrough());
  for (const char* name : {"soft_nms", "box_iou_rotated"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&call_without_gradient>());
  }
}

}  // namespace mylib::autograd
