// An assignment makes training targets, which are constants.
#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("match_boxes", no_gradient());
}

}  // namespace mylib::autograd
