"""Suppression within one list of boxes, with ultralytics' rounding and its order among equal scores."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, is_named, replaces, require, widened
from mylib.compat.clients._thresholds import just_below, rounded
from mylib.compat.clients.ultralytics._boxes import EPS, centred_boxes, in_degrees

LEAST_PROBIOU = 1e-3  # below it, rounding decides which far boxes suppress each other
_MODULE, _METRICS = "ultralytics.utils.nms", "ultralytics.utils.metrics"
_LEAST_AREA = 2.0  # from here on, the eps in ultralytics' overlaps is lost in rounding
_PAIRS_AT_ONCE = 2**22
_suppresses_at_equality: list[bool] = []  # what the installed release does, once it is known


def best_first(scores: Tensor) -> Tensor:
    """Not a stable sort, so that equal scores fall as they do in ultralytics."""
    return scores.to(torch.promote_types(scores.dtype, torch.float32)).argsort(descending=True)


def _in_order(scores: Tensor) -> Tensor:
    """Scores for boxes that are sorted already. Those that round to the same value stay in order too."""
    return torch.arange(0, -len(scores), -1, dtype=torch.float32, device=scores.device)


def by_probiou(boxes: Tensor, scores: Tensor, threshold: float, most: int | None = None) -> Tensor:
    """Fast NMS. The operator has no eps, which counts only between two small boxes and raises their overlap."""
    order = best_first(scores)
    boxes = in_degrees(boxes.detach()[order])
    least_affinity = 1 - (1 - threshold) ** 2  # the lower it is, the more of it an eps makes up
    (small,) = ((boxes[:, 2] * boxes[:, 3]).abs() < _LEAST_AREA / math.sqrt(least_affinity)).nonzero(as_tuple=True)
    if len(small) < 2:
        return order[ops.fast_nms(boxes, _in_order(scores), threshold, max_output=most, metric="probiou")]
    dropped = torch.zeros_like(order, dtype=torch.bool)
    dropped[small] = _are_overlapped(boxes, small, small, partial(ops.box_probiou, eps=EPS), threshold)
    if len(small) < len(boxes):
        kept = ops.fast_nms(boxes, _in_order(scores), threshold, metric="probiou")
        order, dropped = order[kept], dropped[kept]
    return order[~dropped][:most]


def _by_iou(boxes: Tensor, scores: Tensor, threshold: float, box_iou: Callable[..., Tensor]) -> Tensor:
    """Fast NMS. Here the eps lowers the overlap of two small boxes, so ultralytics' own function decides for them."""
    order = best_first(scores)
    boxes = boxes.detach()[order].float()
    (small,) = (~((boxes[:, 2:] - boxes[:, :2]).prod(1) >= _LEAST_AREA)).nonzero(as_tuple=True)
    if len(small) < 2:
        return order[ops.fast_nms(boxes, _in_order(scores), threshold)]
    dropped = torch.ones_like(order, dtype=torch.bool)
    if len(small) < len(boxes):
        dropped[ops.fast_nms(boxes, _in_order(scores), threshold)] = False
    dropped[small] = _are_overlapped(boxes, small, torch.arange(len(boxes), device=boxes.device), box_iou, threshold)
    return order[~dropped]


def _are_overlapped(
    boxes: Tensor, ranks: Tensor, rivals: Tensor, overlap: Callable[..., Tensor], threshold: float
) -> Tensor:
    """For the box at each of `ranks`, whether a better one among `rivals` overlaps it by more than the threshold."""
    step, found = max(1, _PAIRS_AT_ONCE // len(rivals)), []
    for first in range(0, len(ranks), step):
        some, others = ranks[first : first + step], rivals[: first + step] if rivals is ranks else rivals
        found.append(((overlap(boxes[some], boxes[others]) > threshold) & (others < some[:, None])).any(1))
    return torch.cat(found)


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
    require(scores.shape == boxes.shape[:1], "for boxes and scores that do not pair up")
    float_dtype(boxes, scores)
    if is_named(iou_func, f"{_METRICS}.batch_probiou"):
        require(boxes.shape[1:] == (5,) and LEAST_PROBIOU <= iou_threshold <= 1, "for these boxes or this threshold")
        return by_probiou(boxes, scores, float(iou_threshold))
    require(is_named(iou_func, f"{_METRICS}.box_iou") and boxes.shape[1:] == (4,), "for another overlap")
    if not _suppresses_at_equality:
        halves = torch.tensor([[0, 0, 8, 8], [0, 0, 8, 4]], dtype=torch.float32, device="cpu")
        _suppresses_at_equality.append(len(original(boxes=halves, scores=halves[:, 3], iou_threshold=0.5)) == 1)
    threshold = (just_below if _suppresses_at_equality[0] else rounded)(iou_threshold, torch.float32)
    require(threshold >= 0, "for a threshold that boxes reach without meeting")
    return _by_iou(boxes, scores, threshold, iou_func)


def _upright_candidates(sample: Sample, owner: Any) -> Iterator[Arguments]:
    boxes, scores = sample.boxes(20), sample.rand(20)
    boxes[scores.argmax()] += 100  # some releases stop at a box that meets no other
    yield {"boxes": boxes, "scores": scores, "iou_threshold": 0.3}
    yield {"boxes": sample.boxes(40, 6).round(), "scores": sample.rand(40), "iou_threshold": 0.5}


@replaces(_MODULE, "TorchNMS.nms", _upright_candidates, eager_only=True)
def _nms(original: Original, boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    float_dtype(boxes, scores)
    require(scores.dim() == 1 and boxes.shape == (len(scores), 4), "for boxes that are not [N, 4]")
    if len(boxes) < 2:
        return original()  # which then reads nothing
    boxes = widened(boxes)
    sides = boxes[:, 2:] - boxes[:, :2]
    areas = sides.prod(1)
    proper = (sides >= 0).all() & areas.isfinite().all() & ((areas == 0).sum() < 2)  # two without area give a NaN
    require(iou_threshold >= 0 and proper, "for a negative threshold or improper boxes")
    order = best_first(scores)
    return order[ops.nms(boxes[order], _in_order(scores), rounded(iou_threshold, boxes.dtype))]
