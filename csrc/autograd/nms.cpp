// Indices and decayed scores have no gradient.
#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  for (const char* name : {"nms", "batched_nms", "nms_rotated", "fast_nms", "soft_nms", "_offset_nms"})
    m.impl(name, no_gradient());
}

}  // namespace mylib::autograd
