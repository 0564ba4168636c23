// Indices have no gradient.
#include <torch/library.h>

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("nms", torch::CppFunction::makeFallthrough());
  m.impl("batched_nms", torch::CppFunction::makeFallthrough());
}
