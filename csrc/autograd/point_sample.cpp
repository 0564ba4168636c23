#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("point_sample", gradients_for({"input", "points"}));
  m.impl("_point_sample_backward", not_differentiable());
}

}  // namespace mylib::autograd
