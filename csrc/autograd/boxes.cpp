#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("box_iou_rotated", no_gradient());
}

}  // namespace mylib::autograd
