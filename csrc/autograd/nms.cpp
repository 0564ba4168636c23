// Indices, decayed scores and fused boxes have no gradient.
#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  for (const char* name :
       {"nms", "batched_nms", "nms_rotated", "fast_nms", "soft_nms", "nms_groups", "fuse_boxes", "_offset_nms"})
    m.impl(name, no_gradient());
}

}  // namespace mylib::autograd
