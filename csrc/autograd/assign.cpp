// An assignment makes training targets, which are constants. The losses against them have gradients.
#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  for (const char* name : {"linear_assignment", "detr_matching_cost"}) m.impl(name, no_gradient());
  m.impl("detr_losses", gradients_for({"logits", "boxes"}));
  m.impl("_detr_losses_backward", not_differentiable());
  for (const char* name : {"match_boxes", "task_aligned_assign", "dynamic_k_assign"}) m.impl(name, no_gradient());
  m.impl("anchor_class_loss", gradients_for({"logits"}));
  m.impl("_anchor_class_loss_backward", not_differentiable());
  m.impl("anchor_box_loss", gradients_for({"boxes"}));
  m.impl("_anchor_box_loss_backward", not_differentiable());
  m.impl("anchor_distribution_loss", gradients_for({"logits"}));
  m.impl("_anchor_distribution_loss_backward", not_differentiable());
  m.impl("anchor_mask_loss", gradients_for({"prototypes", "coefficients"}));
  m.impl("_anchor_mask_loss_backward", not_differentiable());
}

}  // namespace mylib::autograd
