"""The overlaps and losses of `torchvision.ops`, which mylib has under the same names."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require, require_floats

_OPS = "torchvision.ops"
_UPRIGHT_FORMATS = ("xyxy", "xywh", "cxcywh")
_REDUCTIONS = ("none", "mean", "sum")


def _two_sets(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for fmt in _UPRIGHT_FORMATS:
        yield {"boxes1": sample.boxes(5).requires_grad_(), "boxes2": sample.boxes(7).requires_grad_(), "fmt": fmt}


@replaces(_OPS, "box_iou", _two_sets)
def _box_iou(original: Original, boxes1: Tensor, boxes2: Tensor, fmt: str = "xyxy") -> Tensor:
    require(fmt in _UPRIGHT_FORMATS, "for rotated boxes, whose kernel is switched instead")
    require_floats(boxes1, boxes2)
    return ops.box_iou(boxes1, boxes2, fmt)


@replaces(_OPS, "generalized_box_iou", _two_sets)
def _generalized_box_iou(original: Original, boxes1: Tensor, boxes2: Tensor) -> Tensor:
    require_floats(boxes1, boxes2)
    return ops.generalized_box_iou(boxes1, boxes2)


def _replace_overlap(name: str) -> None:
    @replaces(_OPS, name, _two_sets)
    def overlap(original: Original, boxes1: Tensor, boxes2: Tensor, eps: float) -> Tensor:
        require_floats(boxes1, boxes2)
        return getattr(ops, name)(boxes1, boxes2, eps)


def _pairs(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for reduction in _REDUCTIONS:
        boxes1, boxes2 = sample.boxes(6).requires_grad_(), sample.boxes(6).requires_grad_()
        yield {"boxes1": boxes1, "boxes2": boxes2, "reduction": reduction}


def _replace_loss(name: str) -> None:
    @replaces(_OPS, name, _pairs)
    def loss(original: Original, boxes1: Tensor, boxes2: Tensor, reduction: str, eps: float) -> Tensor:
        require_floats(boxes1, boxes2)
        return getattr(ops, name)(boxes1, boxes2, reduction, eps)


for _kind in ("distance", "complete"):
    _replace_overlap(f"{_kind}_box_iou")
for _kind in ("generalized", "distance", "complete"):
    _replace_loss(f"{_kind}_box_iou_loss")


def _logits(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for reduction, alpha, gamma in zip(_REDUCTIONS, (0.25, -1, 0.6), (2, 1.5, 0), strict=True):
        tensors = {"inputs": (3 * sample.randn(4, 3)).requires_grad_(), "targets": sample.rand(4, 3).round(decimals=1)}
        yield tensors | {"alpha": alpha, "gamma": gamma, "reduction": reduction}


@replaces(_OPS, "sigmoid_focal_loss", _logits)
def _focal_loss(
    original: Original, inputs: Tensor, targets: Tensor, alpha: float, gamma: float, reduction: str
) -> Tensor:
    require_floats(inputs, targets)
    return ops.sigmoid_focal_loss(inputs, targets, alpha, gamma, reduction)
