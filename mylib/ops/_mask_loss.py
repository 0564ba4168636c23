"""The loss of masks that are mixed from prototypes, as in YOLO and YOLACT."""

from __future__ import annotations

import torch
from torch import Tensor

from mylib.ops._anchor_losses import logit_entropy
from mylib.ops._definition import definition
from mylib.ops._mask_routes import inside, mixed

__all__ = ["assembled_mask_loss"]


def assembled_mask_loss(prototypes: Tensor, coefficients: Tensor, boxes: Tensor, targets: Tensor) -> Tensor:
    """YOLO's mask loss: the binary cross-entropy of a mix of prototypes, summed inside each box.

    Args:
        prototypes: `[C, h, w]`.
        coefficients: `[N, C]`. Their product with the prototypes gives the logits.
        boxes: `[N, 4]` in the prototypes' pixels. Pixel (x, y) is inside if `x1 <= x < x2` and `y1 <= y < y2`.
        targets: `[N, h, w]`: floating probabilities, or bool or integers with non-zero as set.

    Returns:
        `[N]` in float32, or in float64 if the product is, with gradients for the prototypes and the coefficients.
    """
    return torch.ops.mylib.assembled_mask_loss(prototypes, coefficients, boxes, targets)


@definition("assembled_mask_loss")
def _assembled_mask_loss(prototypes: Tensor, coefficients: Tensor, boxes: Tensor, targets: Tensor) -> Tensor:
    wanted = inside(boxes, *prototypes.shape[1:])
    logits = torch.where(wanted, mixed(prototypes, coefficients), 0)
    truth = (targets.detach() if targets.is_floating_point() else targets != 0).to(logits.dtype)
    return torch.where(wanted, logit_entropy(logits, truth), 0).sum((1, 2))
