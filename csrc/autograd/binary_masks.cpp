#include <torch/library.h>

#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  for (const char* name : {"masks_to_boxes", "mask_iou", "mask_nms", "connected_components", "_encode_rle",
                           "_decode_rle", "_masks_to_polygons", "_decode_polygons"}) {
    m.impl(name, no_gradient());
  }
}

}  // namespace mylib::autograd
