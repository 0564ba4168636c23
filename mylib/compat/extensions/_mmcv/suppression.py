"""mmcv's kinds of NMS. Its thresholds are float32 numbers, and some suppress at an IoU equal to theirs."""

import ctypes
import math

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.extensions._mmcv.overlaps import from_clockwise_radians, with_last_pixel

_NAIVE, _LINEAR, _GAUSSIAN = range(3)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    return ops.nms(with_last_pixel(boxes, offset), scores, _as_float32(iou_threshold))


def nms_match(dets: Tensor, iou_threshold: float) -> list[list[int]]:
    """For each kept box, its index and those of the boxes that it suppresses, all best first."""
    boxes, scores = dets[:, :4], dets[:, 4]
    leaders = ops.nms_groups(boxes, scores, _just_under(iou_threshold)).tolist()
    groups: dict[int, list[int]] = {}
    for index in scores.argsort(descending=True, stable=True).tolist():
        groups.setdefault(leaders[index], []).append(index)
    return list(groups.values())


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    labels: Tensor,
    iou_threshold: float,
    multi_label: int,
) -> Tensor:
    """mmcv takes the labels, as a sixth column too, and does not use them."""
    threshold = _just_under(iou_threshold) if dets.is_cpu else _as_float32(iou_threshold)
    return ops.nms_rotated(from_clockwise_radians(dets), scores, threshold)


@torch.no_grad()
def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    """The first rows of `dets` get the kept boxes with their new scores."""
    if method not in (_NAIVE, _LINEAR, _GAUSSIAN):
        raise ValueError(f"softnms: method must be 0 (naive), 1 (linear) or 2 (gaussian), got {method}")
    corners, threshold = with_last_pixel(boxes, offset), _just_under(iou_threshold)
    if method == _NAIVE:
        kept, new_scores = _naive(corners, scores, threshold, min_score)
    else:
        name = "linear" if method == _LINEAR else "gaussian"
        kept, new_scores = ops.soft_nms(corners, scores, threshold, _as_float32(sigma), min_score, name)
    if len(scores) and not len(kept):  # mmcv takes the best box before it looks at `min_score`
        new_scores, kept = scores.max(0, keepdim=True)
    dets[: len(kept)] = torch.cat([boxes[kept], new_scores[:, None]], 1)
    return kept


def _naive(boxes: Tensor, scores: Tensor, threshold: float, min_score: float) -> tuple[Tensor, Tensor]:
    """A suppressed box gets the score 0, and stays if `min_score` allows that."""
    survivors = ops.nms(boxes, scores, threshold)
    new_scores = torch.zeros_like(scores).index_copy_(0, survivors, scores[survivors])
    new_scores, order = new_scores.sort(descending=True, stable=True)
    high_enough = new_scores >= min_score
    return order[high_enough], new_scores[high_enough]


def _as_float32(number: float) -> float:
    return ctypes.c_float(number).value


def _just_under(threshold: float) -> float:
    """mylib suppresses above its threshold, so this one takes in an IoU that equals mmcv's."""
    return math.nextafter(_as_float32(threshold), -math.inf)
