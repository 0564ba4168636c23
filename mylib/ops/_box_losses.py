"""Losses that pull boxes onto their targets."""

from typing import Any

import torch
from torch import Tensor

from mylib.ops import _box_formulas as formulas
from mylib.ops._batching import map_by_broadcasting, map_by_loop
from mylib.ops._definition import compute_dtype, definition

__all__ = ["box_iou_rotated_loss", "complete_box_iou_loss", "distance_box_iou_loss", "generalized_box_iou_loss"]


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 less the GIoU of each box with its counterpart.

    Args:
        boxes1: [..., 4] as (x1, y1, x2, y2), of a floating or integer dtype.
        boxes2: [..., 4], which broadcasts with `boxes1`.
        reduction: "none", "mean" or "sum". The mean of no boxes is 0.
        eps: added to each divisor.

    Returns:
        [...] or a scalar. It is float64 if a box is, and otherwise float32.
    """
    return torch.ops.mylib.generalized_box_iou_loss(boxes1, boxes2, reduction, eps)


def distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 less the DIoU of each box with its counterpart. The arguments are those of `generalized_box_iou_loss`."""
    return torch.ops.mylib.distance_box_iou_loss(boxes1, boxes2, reduction, eps)


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7) -> Tensor:
    """1 less the CIoU of each box with its counterpart. The arguments are those of `generalized_box_iou_loss`."""
    return torch.ops.mylib.complete_box_iou_loss(boxes1, boxes2, reduction, eps)


def box_iou_rotated_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """1 less the exact IoU of each rotated box with its counterpart, with gradients for both.

    Args:
        boxes1: [..., 5] as (cx, cy, w, h, angle), the angle in degrees counter-clockwise.
        boxes2: [..., 5], which broadcasts with `boxes1`.
        reduction: "none", "mean" or "sum". The mean of no boxes is 0.

    Returns:
        [...] or a scalar. It is float64 if a box is, and otherwise float32.
    """
    return torch.ops.mylib.box_iou_rotated_loss(boxes1, boxes2, reduction)


def _vmap(op: Any, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    return (map_by_broadcasting if args[2] == "none" else map_by_loop)(op, info, in_dims, *args)


def _loss_of(overlaps: Tensor, reduction: str, dtype: torch.dtype) -> Tensor:
    losses = 1 - overlaps
    if reduction == "mean":
        losses = losses / torch.ones_like(losses).sum().clamp(min=1)
    return (losses if reduction == "none" else losses.sum()).to(dtype)


def _penalised(boxes1: Tensor, boxes2: Tensor, penalty: formulas.Penalty, reduction: str, eps: float) -> Tensor:
    overlaps = formulas.penalised_iou(*formulas.lined_up(boxes1, boxes2, paired=True), penalty, eps, for_loss=True)
    return _loss_of(overlaps, reduction, compute_dtype(boxes1, boxes2))


@definition("generalized_box_iou_loss", vmap=_vmap)
def _generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str, eps: float) -> Tensor:
    return _penalised(boxes1, boxes2, "hull", reduction, eps)


@definition("distance_box_iou_loss", vmap=_vmap)
def _distance_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str, eps: float) -> Tensor:
    return _penalised(boxes1, boxes2, "distance", reduction, eps)


@definition("complete_box_iou_loss", vmap=_vmap)
def _complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str, eps: float) -> Tensor:
    return _penalised(boxes1, boxes2, "aspect", reduction, eps)


@definition("box_iou_rotated_loss", vmap=_vmap)
def _box_iou_rotated_loss(boxes1: Tensor, boxes2: Tensor, reduction: str) -> Tensor:
    overlaps = formulas.rotated_iou(*formulas.lined_up(boxes1, boxes2, paired=True, widest=True))
    return _loss_of(overlaps, reduction, compute_dtype(boxes1, boxes2))
