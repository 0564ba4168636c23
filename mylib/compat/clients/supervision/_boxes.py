"""Upright boxes. supervision measures them in float64, and rounds an overlap to float32 before it compares it."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require
from mylib.compat.clients._arrays import (
    Array,
    before_rounding,
    require_arrays,
    require_coordinates,
    scores_for,
    shared,
)
from mylib.compat.clients.supervision._shared import IOU, NMS, classes_of, flags_at, metrics, mode_of


def _in_float64(boxes: Array) -> Array:
    require_arrays(boxes)
    require(boxes.shape[1:] == (4,), "for boxes that are not [N, 4]")
    require_coordinates(boxes)
    return boxes.astype(np.float64, copy=False)


def _whole_boxes(sample: Sample, count: int) -> Array:
    """Small whole numbers give overlaps that are exactly at a threshold. One box has no area, and one is inverted."""
    boxes = sample.boxes(count, 12).round().numpy()
    boxes[0, 2], boxes[1] = boxes[0, 0], boxes[1, [2, 1, 0, 3]]
    return boxes


def _two_sets(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for metric in metrics():
        first, second = _whole_boxes(sample, 5).astype(np.int64), sample.boxes(7).numpy()
        yield {"boxes_true": first, "boxes_detection": second, "overlap_metric": metric}


@replaces(IOU, "_box_overlap_float64", _two_sets, name="supervision's box IoU", eager_only=True, keeps=["from_value"])
def _box_overlap(original: Original, boxes_true: Array, boxes_detection: Array, overlap_metric: Any) -> Array:
    first, second = (shared(_without_inverted(_in_float64(boxes))) for boxes in (boxes_true, boxes_detection))
    return ops.box_iou(first, second, mode=mode_of(overlap_metric)).numpy()


def _without_inverted(boxes: Array) -> Array:
    """A negative area would give -0 where supervision gives 0."""
    inverted = boxes[:, 2:] < boxes[:, :2]
    return np.where(inverted.any(1, keepdims=True), 0.0, boxes) if inverted.any() else boxes


def _can_rank_alone(scores: Array) -> bool:
    """Whether all differ. Ties go by NumPy's unstable argsort, which takes several times as long as this."""
    in_order = np.sort(scores)
    return scores.dtype in (np.float32, np.float64) and bool((in_order[:-1] < in_order[1:]).all()) and len(scores) > 1


def _detections(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for metric, threshold in zip(metrics(), (0.4, 0.5), strict=False):
        for count, levels, categories in [(20, 9, None), (80, 2**30, sample.randint(3, 80).numpy())]:
            yield {
                "boxes": _whole_boxes(sample, count),
                "scores": sample.randint(levels, count).numpy() / levels,
                "categories": categories,
                "iou_threshold": threshold,
                "overlap_metric": metric,
            }


@replaces(
    NMS,
    "_box_non_max_suppression_from_arrays",
    _detections,
    name="supervision's box NMS",
    eager_only=True,
    keeps=["_validate_iou_threshold", "from_value"],
)
def _box_nms(
    original: Original, boxes: Array, scores: Array, categories: Array | None, iou_threshold: float, overlap_metric: Any
) -> Array:
    library = sys.modules[NMS]
    library._validate_iou_threshold(iou_threshold)
    rows = _in_float64(boxes)
    require_arrays(scores)
    require(scores.shape == rows.shape[:1], "for scores that are not one for each box")
    classes = np.zeros(len(rows), np.int64) if categories is None else categories
    kept = ops.batched_nms(
        shared(rows),
        shared(scores if _can_rank_alone(scores) else scores_for(library._sort_for_nms(scores, categories)[0])),
        classes_of(classes),
        before_rounding(float(iou_threshold)),
        mode=mode_of(overlap_metric),
    )
    return flags_at(kept.numpy(), len(rows))
