"""RetinaNet's classification loss."""

import torch
from torch import Tensor, where

from mylib.ops._definition import compute_dtype, definition

__all__ = ["sigmoid_focal_loss"]

_CERTAIN_MARGIN = 1000.0  # exp(-margin) is 0 from here on


def sigmoid_focal_loss(
    inputs: Tensor, targets: Tensor, alpha: float = 0.25, gamma: float = 2.0, reduction: str = "none"
) -> Tensor:
    """The binary cross-entropy of each logit, scaled down where the logit is already right.

    Args:
        inputs: logits of any shape. Infinite ones give the limits of the loss and of its gradient.
        targets: of the same shape and of any real dtype, from 0 to 1.
        alpha: the weight of a target of 1, against 1 - alpha for a target of 0. With -1 both weigh 1.
        gamma: the power of 1 - p_t that scales each loss.
        reduction: "none", "mean" or "sum".

    Returns:
        The losses in the wider of the two dtypes, or their mean or sum in at least float32.
    """
    return torch.ops.mylib.sigmoid_focal_loss(inputs, targets, alpha, gamma, reduction)


@definition("sigmoid_focal_loss")
def _sigmoid_focal_loss(inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str) -> Tensor:
    dtype = compute_dtype(inputs, targets)
    logits, share = inputs.to(dtype), targets.to(dtype)
    # `wrong` is the target's share in the class that the logit speaks against.
    margin, wrong = where(logits < 0, -logits, logits), where(logits < 0, share, 1 - share)
    odds = (-where(margin > _CERTAIN_MARGIN, _CERTAIN_MARGIN, margin)).exp()
    error = (wrong + odds * (1 - wrong)) / (1 + odds)
    focus = where(error == 0, 0.0 if gamma else 1.0, where(error == 0, 1.0, error) ** gamma)
    weight = 1.0 if alpha < 0 else alpha * share + (1 - alpha) * (1 - share)
    margin = where(margin.isinf() & (weight * wrong == 0), 0.0, margin)
    losses = focus * (weight * odds.log1p() + weight * wrong * margin)
    if reduction == "none":
        return losses.to(torch.promote_types(inputs.dtype, targets.dtype))
    return losses.sum() / losses.numel() if reduction == "mean" else losses.sum()  # ONNX has no mean of nothing
