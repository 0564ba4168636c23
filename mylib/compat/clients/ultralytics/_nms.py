"""Suppression within one list of boxes, with ultralytics' rounding and its order among equal scores."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, is_named, replaces, require, require_floats
from mylib.compat.clients.ultralytics._boxes import EPS, centred_boxes, in_degrees

LEAST_PROBIOU = 1e-3  # below it, rounding decides which far boxes suppress each other
_MODULE, _METRICS = "ultralytics.utils.nms", "ultralytics.utils.metrics"
_LEAST_AREA = 2.0  # from here on, the eps in ultralytics' overlaps is lost in rounding
_PAIRS_AT_ONCE = 2**22


def best_first(scores: Tensor) -> Tensor:
    """Not a stable sort, so that equal scores fall as they do in ultralytics."""
    return scores.to(torch.promote_types(scores.dtype, torch.float32)).argsort(descending=True)


def _in_order(scores: Tensor) -> Tensor:
    """Scores for boxes that are sorted already. Those that round to the same value stay in order too."""
    return torch.arange(0, -len(scores), -1, dtype=torch.float32, device=scores.device)


def by_probiou(boxes: Tensor, scores: Tensor, threshold: float, most: int | None = None) -> Tensor:
    order = best_first(scores)
    boxes = in_degrees(boxes.detach()[order])
    if not ((boxes[:, 2] * boxes[:, 3]).abs() < _LEAST_AREA).any():
        return order[ops.fast_nms(boxes, _in_order(scores), threshold, max_output=most, metric="probiou")]
    step, dropped = max(1, _PAIRS_AT_ONCE // len(boxes)), []
    for first in range(0, len(boxes), step):
        overlaps = ops.box_probiou(boxes[first : first + step], boxes[: first + step], eps=EPS)
        dropped.append((overlaps > threshold).tril_(first - 1).any(1))
    return order[~torch.cat(dropped)][:most]


def _candidates(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {"boxes": sample.boxes(20), "scores": sample.rand(20), "iou_threshold": 0.3}
    for side in (20, 0.05):
        yield {
            "boxes": centred_boxes(sample, 20, side, rotated=True),
            "scores": sample.rand(20),
            "iou_threshold": 0.5,
            "iou_func": sys.modules[_METRICS].batch_probiou,
        }


@replaces(_MODULE, "TorchNMS.fast_nms", _candidates, eager_only=True)
def _fast_nms(
    original: Original,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    use_triu: bool,
    iou_func: Any,
    exit_early: bool,
) -> Tensor:
    require(use_triu, "for use_triu=False")
    require(len(boxes) == len(scores), "for boxes and scores that do not pair up")
    require_floats(boxes, scores)
    if is_named(iou_func, f"{_METRICS}.batch_probiou"):
        require(boxes.shape[1:] == (5,) and iou_threshold >= LEAST_PROBIOU, "for these boxes or this threshold")
        return by_probiou(boxes, scores, iou_threshold)
    require(is_named(iou_func, f"{_METRICS}.box_iou") and boxes.shape[1:] == (4,), "for another overlap")
    boxes = boxes.float()
    require(((boxes[:, 2:] - boxes[:, :2]).prod(1) >= _LEAST_AREA).all(), "for boxes so small that its eps counts")
    threshold, halves = boxes.new_tensor(iou_threshold), boxes.new_tensor([[0, 0, 8, 8], [0, 0, 8, 4]])
    if len(original(boxes=halves, scores=halves[:, 3], iou_threshold=0.5)) == 1:  # this release suppresses at equality
        threshold = threshold.nextafter(threshold - 1)
    order = best_first(scores)
    return order[ops.fast_nms(boxes[order], _in_order(scores), threshold.item())]


def _upright_candidates(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {"boxes": sample.boxes(20), "scores": sample.rand(20), "iou_threshold": 0.3}
    yield {"boxes": sample.boxes(40, 6).round(), "scores": sample.rand(40), "iou_threshold": 0.5}


@replaces(_MODULE, "TorchNMS.nms", _upright_candidates, eager_only=True)
def _nms(original: Original, boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    require_floats(boxes, scores)
    require(boxes.shape == (len(scores), 4), "for boxes that are not [N, 4]")
    areas = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(1)
    require(iou_threshold >= 0 and ((areas > 0) & areas.isfinite()).all(), "for a negative threshold or improper boxes")
    order, rounded = best_first(scores), boxes.new_tensor(iou_threshold).item()
    return order[ops.nms(boxes[order], _in_order(scores), rounded)]
