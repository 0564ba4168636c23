// An assignment makes training targets, which are constants.
#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  for (const char* name : {"match_boxes", "task_aligned_assign"}) m.impl(name, no_gradient());
}

}  // namespace mylib::autograd
