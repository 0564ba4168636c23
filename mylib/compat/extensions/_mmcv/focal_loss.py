"""mmcv's sigmoid focal loss, whose targets are class indices. Any other index, such as C, is the background."""

import torch
from torch import Tensor

from mylib import ops


def _losses(input: Tensor, target: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    if alpha < 0:  # mylib would take that for no weighting
        raise ValueError(f"sigmoid_focal_loss: alpha must not be negative, got {alpha}")
    is_target = target.unsqueeze(1) == torch.arange(input.shape[1], device=input.device)
    losses = ops.sigmoid_focal_loss(input, is_target.to(input.dtype), alpha, gamma)
    return losses * weight.index_select(0, target).unsqueeze(1) if weight.numel() else losses


@torch.no_grad()
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    output.copy_(_losses(input, target, weight, gamma, alpha))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """The slope of each loss. mmcv multiplies it by the upstream gradient."""
    with torch.enable_grad():
        logits = input.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(_losses(logits, target, weight, gamma, alpha).sum(), logits)
    grad_input.copy_(slopes)
