#include <torch/library.h>

#include "autocast/keep_dtypes.h"

namespace mylib::autocast {
namespace {

void register_rules(torch::Library& m) {
  for (const char* name : {"nms", "batched_nms", "multiclass_nms", "soft_nms", "nms_rotated", "box_iou_rotated"})
    m.impl(name, keep_dtypes());
}

}  // namespace

TORCH_LIBRARY_IMPL(mylib, AutocastCPU, m) {
  register_rules(m);
}

TORCH_LIBRARY_IMPL(mylib, AutocastCUDA, m) {
  register_rules(m);
}

}  // namespace mylib::autocast
