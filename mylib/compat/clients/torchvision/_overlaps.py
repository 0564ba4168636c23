"""The overlaps and losses of `torchvision.ops`, which mylib has under the same names."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import (
    Arguments,
    Original,
    Sample,
    float_dtype,
    is_autocast,
    replaces,
    require,
    require_numbers,
)
from mylib.compat.clients._strides import in_the_originals_order

_OPS = "torchvision.ops"
_UPRIGHT_FORMATS = ("xyxy", "xywh", "cxcywh")
_REDUCTIONS = ("none", "mean", "sum")


def _two_sets(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for fmt in _UPRIGHT_FORMATS:
        yield {"boxes1": sample.boxes(5).requires_grad_(), "boxes2": sample.boxes(7).requires_grad_(), "fmt": fmt}


def _measure(
    operator: Callable[..., Tensor], original: Original, boxes1: Tensor, boxes2: Tensor, *options: Any
) -> Tensor:
    float_dtype(boxes1, boxes2)  # torchvision too gives float32 for 16-bit boxes
    require_numbers(*options)
    return in_the_originals_order(operator(boxes1, boxes2, *options), original, boxes1=boxes1, boxes2=boxes2)


@replaces(_OPS, "box_iou", _two_sets)
def _box_iou(original: Original, boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    require(fmt in _UPRIGHT_FORMATS, "for rotated boxes, whose kernel is switched instead")
    return _measure(ops.box_iou, original, boxes1, boxes2, fmt)


@replaces(_OPS, "generalized_box_iou", _two_sets)
def _generalized_box_iou(original: Original, boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return _measure(ops.generalized_box_iou, original, boxes1, boxes2)


def _replace_overlap(name: str) -> None:
    @replaces(_OPS, name, _two_sets)
    def overlap(original: Original, boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
        return _measure(getattr(ops, name), original, boxes1, boxes2, eps)


def _pairs(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for reduction in _REDUCTIONS:
        boxes1, boxes2 = sample.boxes(6).requires_grad_(), sample.boxes(6).requires_grad_()
        yield {"boxes1": boxes1, "boxes2": boxes2, "reduction": reduction}


def _replace_loss(name: str) -> None:
    @replaces(_OPS, name, _pairs)
    def loss(original: Original, boxes1: Tensor, boxes2: Tensor, reduction: str, eps: float) -> Tensor:
        # torchvision broadcasts only the second set. Otherwise it raises, and so stops a mean over all pairs.
        paired = boxes1.shape == boxes2.shape or torch.broadcast_shapes(boxes1.shape, boxes2.shape) == boxes1.shape
        require(paired, "for boxes that do not pair up")
        return _measure(getattr(ops, name), original, boxes1, boxes2, reduction, eps)


for _kind in ("distance", "complete"):
    _replace_overlap(f"{_kind}_box_iou")
for _kind in ("generalized", "distance", "complete"):
    _replace_loss(f"{_kind}_box_iou_loss")


def _logits(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for reduction, alpha, gamma in zip(_REDUCTIONS, (0.25, -1, 0.6), (2, 1.5, 0), strict=True):
        tensors = {"inputs": (3 * sample.randn(4, 3)).requires_grad_(), "targets": sample.rand(4, 3).round(decimals=1)}
        yield tensors | {"alpha": alpha, "gamma": gamma, "reduction": reduction}


@replaces(_OPS, "sigmoid_focal_loss", _logits)
def _focal_loss(original: Original, inputs: Tensor, targets: Tensor, alpha: Any, gamma: Any, reduction: str) -> Tensor:
    require(getattr(alpha, "ndim", 0) == 0 and (0 <= alpha <= 1 or alpha == -1), "for this alpha")
    require(isinstance(gamma, Tensor) or getattr(gamma, "ndim", 0) == 0, "for an array as gamma")
    dtype = float_dtype(inputs, targets, *([gamma] if getattr(gamma, "ndim", 0) else []))
    dtype = torch.float32 if is_autocast(inputs) else dtype  # in which it runs the cross-entropy
    logits = inputs.to(dtype) if reduction == "none" else inputs  # a sum is float32 in any case
    return ops.sigmoid_focal_loss(logits, targets, alpha, gamma, reduction).to(dtype)
