// An assignment makes training targets, which are constants.
#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  for (const char* name : {"linear_assignment", "detr_matching_cost"}) m.impl(name, no_gradient());
  m.impl("detr_losses", gradients_for({"logits", "boxes"}));
  m.impl("_detr_losses_backward", not_differentiable());
  for (const char* name : {"match_boxes", "task_aligned_assign"}) m.impl(name, no_gradient());
}

}  // namespace mylib::autograd
