"""RetinaNet's classification loss."""

import torch
from torch import Tensor, where

from mylib.ops._definition import compute_dtype, definition

__all__ = ["sigmoid_focal_loss"]

_CERTAIN_MARGIN = 1000.0  # exp(-margin) is 0 from here on


def sigmoid_focal_loss(
    inputs: Tensor,
    targets: Tensor,
    alpha: int | float | Tensor = 0.25,
    gamma: int | float | Tensor = 2.0,
    reduction: str = "none",
) -> Tensor:
    """The binary cross-entropy of each logit, scaled down where the logit is already right.

    Args:
        inputs: logits of any shape. Infinite ones give the limits of the loss and of its gradient.
        targets: of the same shape and of any real dtype, from 0 to 1.
        alpha: the weight of a target of 1, against 1 - alpha for a target of 0. With -1 both weigh 1.
        gamma: the power of 1 - p_t that scales each loss. Like alpha, it may be a tensor that broadcasts to the shape
            of the logits, such as one value for each class, and then gets a gradient.
        reduction: "none", "mean" or "sum".

    Returns:
        The losses in the wider of the two dtypes, or their mean or sum in at least float32.
    """
    return _by_either_operator(inputs, targets, alpha, gamma, reduction)


@torch.fx.wrap  # a symbolic trace cannot tell a number from a tensor
def _by_either_operator(
    inputs: Tensor, targets: Tensor, alpha: int | float | Tensor, gamma: int | float | Tensor, reduction: str
) -> Tensor:
    if isinstance(alpha, Tensor):
        return torch.ops.mylib._broadcast_focal_loss(inputs, targets, alpha, _as_tensor(gamma), reduction)
    if isinstance(gamma, Tensor):
        return torch.ops.mylib._broadcast_focal_loss(inputs, targets, _as_tensor(alpha), gamma, reduction)
    if torch.jit.is_scripting():
        return torch.ops.mylib.sigmoid_focal_loss(inputs, targets, _as_float(alpha), _as_float(gamma), reduction)
    return torch.ops.mylib.sigmoid_focal_loss(inputs, targets, alpha, gamma, reduction)


def _as_float(number: int | float) -> float:
    return float(number) if isinstance(number, int) else number


def _as_tensor(option: int | float | Tensor) -> Tensor:
    if isinstance(option, Tensor):
        return option
    return torch.full((), _as_float(option), dtype=torch.float64, device="cpu")


@definition("sigmoid_focal_loss")
@definition("_broadcast_focal_loss")
def _sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float | Tensor, gamma: float | Tensor, reduction: str
) -> Tensor:
    dtype = compute_dtype(inputs, targets)
    logits, share = inputs.to(dtype), targets.to(dtype)
    # `wrong` is the target's share in the class that the logit speaks against.
    margin, wrong = where(logits < 0, -logits, logits), where(logits < 0, share, 1 - share)
    odds = (-where(margin > _CERTAIN_MARGIN, _CERTAIN_MARGIN, margin)).exp()
    error = (wrong + odds * (1 - wrong)) / (1 + odds)
    if isinstance(alpha, Tensor) and isinstance(gamma, Tensor):
        alpha, gamma = alpha.to(dtype).to(logits.device), gamma.to(dtype).to(logits.device)
        weight: float | Tensor = where(alpha < 0, 1.0, alpha * share + (1 - alpha) * (1 - share))
        without_error: float | Tensor = (gamma == 0).to(dtype)
    else:
        weight = 1.0 if alpha < 0 else alpha * share + (1 - alpha) * (1 - share)
        without_error = 0.0 if gamma else 1.0
    focus = where(error == 0, without_error, where(error == 0, 1.0, error) ** gamma)
    margin = where(margin.isinf() & (weight * wrong == 0), 0.0, margin)
    losses = focus * (weight * odds.log1p() + weight * wrong * margin)
    if reduction == "none":
        return losses.to(torch.promote_types(inputs.dtype, targets.dtype))
    return losses.sum() / losses.numel() if reduction == "mean" else losses.sum()  # ONNX has no mean of nothing
