#include "autograd/rules.h"
#include "ops/boxes/pairs.h"

namespace mylib::autograd {

TORCH_LIBRARY_IMPL(mylib, Autograd, m) {
  for (const PairOperator& op : kPairOperators) {
    m.impl(op.name, gradients_for({"boxes1", "boxes2"}));
    m.impl(backward_name(op).c_str(), not_differentiable());
  }
  m.impl("sigmoid_focal_loss", gradients_for({"inputs", "targets"}));
  m.impl("_sigmoid_focal_loss_backward", not_differentiable());
  m.impl("_broadcast_focal_loss", gradients_for({"inputs", "targets", "alpha", "gamma"}));
  m.impl("_broadcast_focal_loss_backward", not_differentiable());
  m.impl("box_iou_rotated", no_gradient());
}

}  // namespace mylib::autograd
