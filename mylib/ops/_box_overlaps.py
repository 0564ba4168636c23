"""How much boxes overlap."""

import math

import torch
from torch import Tensor

from mylib.ops import _box_formulas as formulas
from mylib.ops._batching import map_by_broadcasting
from mylib.ops._box_iou_rotated import box_iou_rotated
from mylib.ops._definition import compute_dtype, definition

__all__ = ["box_iou", "box_probiou", "complete_box_iou", "distance_box_iou", "generalized_box_iou"]


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy", paired: bool = False, mode: str = "iou") -> Tensor:
    """The intersection over union of each box with each other one.

    Args:
        boxes1: [..., N, 4], of a floating or integer dtype.
        boxes2: [..., M, 4]. Leading dimensions broadcast.
        fmt: "xyxy", "xywh" or "cxcywh". The rotated formats "cxcywhr", "xywhr" and "xyxyxyxy" go to
            `box_iou_rotated`, and so have no leading dimensions and no gradient.
        paired: compare each box with the one in the same row only.
        mode: what the intersection is divided by: "iou" the union, "iof" the area of the first box, "ios" the smaller
            area. The result is 0 where that is.

    Returns:
        [..., N, M] or, paired, [..., N]. It is float64 if a box is, and otherwise float32.
    """
    if fmt in ("cxcywhr", "xywhr", "xyxyxyxy"):
        return box_iou_rotated(_about_the_centre(boxes1, fmt), _about_the_centre(boxes2, fmt), paired, mode)
    return torch.ops.mylib.box_iou(boxes1, boxes2, fmt, paired, mode)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor, paired: bool = False) -> Tensor:
    """GIoU: the IoU, less the empty share of the smallest box around both. Boxes are xyxy; see `box_iou`."""
    return torch.ops.mylib.generalized_box_iou(boxes1, boxes2, paired)


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7, paired: bool = False) -> Tensor:
    """DIoU: the IoU, less the squared distance of the centres over the squared diagonal of the smallest box around
    both, to which `eps` is added. Boxes are xyxy; see `box_iou`."""
    return torch.ops.mylib.distance_box_iou(boxes1, boxes2, eps, paired)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7, paired: bool = False) -> Tensor:
    """CIoU: `distance_box_iou`, less a term for the difference in aspect. Derivatives take its weight as a constant."""
    return torch.ops.mylib.complete_box_iou(boxes1, boxes2, eps, paired)


def box_probiou(
    boxes1: Tensor, boxes2: Tensor, paired: bool = False, eps: float = 0.0, variance_floor: float = 0.0
) -> Tensor:
    """ProbIoU: 1 less the Hellinger distance of rotated boxes, taken as Gaussians with variances w²/12 and h²/12.

    Args:
        boxes1: [..., N, 5] as (cx, cy, w, h, angle), the angle in degrees counter-clockwise.
        boxes2: [..., M, 5]. Leading dimensions broadcast.
        paired: compare each box with the one in the same row only.
        eps: 1e-7 gives the values of ultralytics. Without it, equal boxes give 1 and a side of 0 gives 0.
        variance_floor: added to each variance, as the loss of ultralytics does.

    Returns:
        [..., N, M] or, paired, [..., N]. It is float64 if a box is, and otherwise float32.
    """
    return torch.ops.mylib.box_probiou(boxes1, boxes2, paired, eps, variance_floor)


def _about_the_centre(boxes: Tensor, fmt: str) -> Tensor:
    """Rotated boxes as cxcywhr, in float32 or float64."""
    boxes = boxes.to(torch.promote_types(boxes.dtype, torch.float32))
    if fmt == "cxcywhr":
        return boxes
    if fmt == "xywhr":
        x, y, width, height, degrees = _columns(boxes, 5, fmt)
    else:
        x, y, x2, y2, x3, y3, _, _ = _columns(boxes, 8, fmt)
        width, height = torch.hypot(x2 - x, y2 - y), torch.hypot(x3 - x2, y3 - y2)
        degrees = torch.atan2(y - y2, x2 - x) * 180 / math.pi
    cos, sin = torch.cos(degrees * math.pi / 180), torch.sin(degrees * math.pi / 180)
    centre = [x + width / 2 * cos + height / 2 * sin, y - width / 2 * sin + height / 2 * cos]
    return torch.stack(centre + [width, height, degrees], -1)  # noqa: RUF005  (TorchScript cannot unpack a list)


def _columns(boxes: Tensor, count: int, fmt: str) -> list[Tensor]:
    if boxes.dim() != 2 or boxes.shape[1] != count:
        raise ValueError(f"box_iou: boxes of fmt {fmt} must have shape [N, {count}], got {list(boxes.shape)}")
    return list(boxes.unbind(1))


@definition("box_iou", vmap=map_by_broadcasting)
def _box_iou(boxes1: Tensor, boxes2: Tensor, fmt: str, paired: bool, mode: str) -> Tensor:
    return formulas.iou(*formulas.lined_up(boxes1, boxes2, paired), fmt, mode).to(compute_dtype(boxes1, boxes2))


def _penalised(boxes1: Tensor, boxes2: Tensor, penalty: formulas.Penalty, eps: float, paired: bool) -> Tensor:
    overlaps = formulas.penalised_iou(*formulas.lined_up(boxes1, boxes2, paired), penalty, eps)
    return overlaps.to(compute_dtype(boxes1, boxes2))


@definition("generalized_box_iou", vmap=map_by_broadcasting)
def _generalized_box_iou(boxes1: Tensor, boxes2: Tensor, paired: bool) -> Tensor:
    return _penalised(boxes1, boxes2, "hull", 0.0, paired)


@definition("distance_box_iou", vmap=map_by_broadcasting)
def _distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float, paired: bool) -> Tensor:
    return _penalised(boxes1, boxes2, "distance", eps, paired)


@definition("complete_box_iou", vmap=map_by_broadcasting)
def _complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float, paired: bool) -> Tensor:
    return _penalised(boxes1, boxes2, "aspect", eps, paired)


@definition("box_probiou", vmap=map_by_broadcasting)
def _box_probiou(boxes1: Tensor, boxes2: Tensor, paired: bool, eps: float, variance_floor: float) -> Tensor:
    overlaps = formulas.probiou(*formulas.lined_up(boxes1, boxes2, paired), eps, variance_floor)
    return overlaps.to(compute_dtype(boxes1, boxes2))
