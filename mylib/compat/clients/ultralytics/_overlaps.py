"""The overlaps that the box losses and the validators use."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import (
    Arguments,
    Original,
    Sample,
    float_dtype,
    replaces,
    require,
    require_numbers,
    widened,
    widened_on_cuda,
)
from mylib.compat.clients._strides import in_the_originals_order
from mylib.compat.clients.ultralytics._boxes import EPS, centred_boxes, corners_of, in_degrees

_METRICS = "ultralytics.utils.metrics"


def _upright_pairs(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for kind in ("GIoU", "DIoU", "CIoU"):
        yield {"box1": sample.boxes(6).requires_grad_(), "box2": sample.boxes(6), "xywh": False, kind: True}
    first, second = centred_boxes(sample, 3, 0.1), centred_boxes(sample, 4, 0.1)
    yield {"box1": first[:, None], "box2": second.requires_grad_(), "GIoU": True}


@replaces(_METRICS, "bbox_iou", _upright_pairs)
def _bbox_iou(
    original: Original, box1: Tensor, box2: Tensor, xywh: bool, GIoU: bool, DIoU: bool, CIoU: bool, eps: float
) -> Tensor:
    require(GIoU or DIoU or CIoU, "for the plain IoU")
    require_numbers(eps)
    require(eps == EPS, "for another eps")
    require(box1.shape[-1] == box2.shape[-1] == 4, "for boxes without 4 columns")
    dtype = float_dtype(box1, box2)
    dtype = widened_on_cuda(dtype, box1) if DIoU or CIoU else dtype
    first, second = torch.broadcast_tensors(*(corners_of(widened(box)) if xywh else box for box in (box1, box2)))
    # The losses, unlike the overlaps, add an eps to the union.
    loss = ops.complete_box_iou_loss if CIoU else ops.distance_box_iou_loss if DIoU else ops.generalized_box_iou_loss
    overlaps = (1 - loss(first.reshape(-1, 4), second.reshape(-1, 4))).to(dtype).view(*first.shape[:-1], 1)
    return in_the_originals_order(overlaps, original, box1=box1, box2=box2) if overlaps.dim() > 2 else overlaps


def _rotated_pairs(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for side, floor in [(20, 0.0), (0.2, 0.0), (1, 0.01)]:
        first, second = (centred_boxes(sample, 6, side, rotated=True) for _ in range(2))
        yield {"obb1": first.requires_grad_(), "obb2": second, "floor": floor}


@replaces(_METRICS, "probiou", _rotated_pairs)
def _probiou(original: Original, obb1: Tensor, obb2: Tensor, CIoU: bool, eps: float, floor: float = 0.0) -> Tensor:
    require(not CIoU, "for CIoU=True")
    require_numbers(floor)
    dtype = _probiou_dtype(obb1, obb2, eps)
    first, second = torch.broadcast_tensors(in_degrees(obb1), in_degrees(obb2))
    return ops.box_probiou(first, second, paired=True, eps=eps, variance_floor=floor).to(dtype)[:, None]


@replaces(_METRICS, "batch_probiou", _rotated_pairs)
def _batch_probiou(original: Original, obb1: Any, obb2: Any, eps: float) -> Tensor:
    first, second = (boxes if isinstance(boxes, Tensor) else torch.from_numpy(boxes) for boxes in (obb1, obb2))
    dtype = _probiou_dtype(first, second, eps)
    return ops.box_probiou(in_degrees(first), in_degrees(second), eps=eps).to(dtype)


def _probiou_dtype(first: Tensor, second: Tensor, eps: float) -> torch.dtype:
    require(first.shape[1:] == second.shape[1:] == (5,), "for boxes that are not [N, 5]")
    require_numbers(eps)
    require(0 < eps <= 10 * EPS, "for another eps")
    return widened_on_cuda(float_dtype(first, second), first)
