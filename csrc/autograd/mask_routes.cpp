#include <torch/library.h>

#include "autograd/rules.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  m.impl("resize_masks", gradients_for({"logits"}));
  m.impl("_resize_masks_backward", not_differentiable());
  m.impl("assemble_masks", gradients_for({"prototypes", "coefficients"}));
  m.impl("_assemble_masks_backward", not_differentiable());
  m.impl("mask_stability", no_gradient());
  m.impl("resize_argmax", no_gradient());
  m.impl("paste_masks", gradients_for({"masks"}));
  m.impl("_paste_masks_backward", not_differentiable());
  m.impl("assembled_mask_loss", gradients_for({"prototypes", "coefficients"}));
  m.impl("_assembled_mask_loss_backward", not_differentiable());
}

}  // namespace mylib::autograd
