"""mmcv's focal losses, whose targets are class indices. In the sigmoid loss any other, such as C, is the background."""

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


def _of_targets(softmax: Tensor, target: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's probability, its logarithm, and the factor of its loss, which is 0 for a negative target."""
    labels = target.clamp(min=0)
    chosen = softmax.gather(1, labels[:, None])[:, 0].to(torch.promote_types(softmax.dtype, torch.float32))
    factor = (target >= 0).to(chosen.dtype) * alpha
    logarithm = chosen.clamp(min=torch.finfo(torch.float32).tiny).log()
    return chosen, logarithm, factor * weight[labels] if weight.numel() else factor


@torch.no_grad()
def softmax_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """`input` holds the probabilities."""
    chosen, logarithm, factor = _of_targets(input, target, weight, alpha)
    output.copy_(-factor * (1 - chosen) ** gamma * logarithm)


@torch.no_grad()
def softmax_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, buff: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    """The slope of each loss in the logits behind `input`."""
    chosen, logarithm, factor = _of_targets(input, target, weight, alpha)
    of_focus = torch.where(chosen == 1, 0, gamma * (1 - chosen) ** (gamma - 1) * chosen * logarithm)
    is_target = target.unsqueeze(1) == torch.arange(input.shape[1], device=input.device)
    grad_input.copy_((factor * (of_focus - (1 - chosen) ** gamma))[:, None] * (is_target.to(chosen.dtype) - input))
