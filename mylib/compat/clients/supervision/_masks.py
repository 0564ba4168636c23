"""Dense masks, which are read where they lie. A CompactMask keeps supervision's own code."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require
from mylib.compat.clients._arrays import Array, require_arrays, scores_for, shared
from mylib.compat.clients.supervision._shared import IOU, NMS, classes_of, flags_at, metrics, mode_of

# Up to here supervision divides its counts in float32, as mylib does, and a float32 holds any pixel's position.
_MOST_PIXELS = 2**24


def _countable(masks: Array) -> Tensor:
    require_arrays(masks)
    require(masks.ndim == 3 and masks.dtype == bool, "for masks that are not boolean [N, H, W]")
    require(masks.shape[1] * masks.shape[2] <= _MOST_PIXELS, "for masks of over 2²⁴ pixels")
    return shared(masks)


def _blobs(sample: Sample, count: int) -> Array:
    """The first is empty, and the second is the pixel at the origin."""
    x1, y1, x2, y2 = sample.boxes(count, 8).numpy().T[:, :, None, None]
    y, x = np.ogrid[:7, :9]
    masks = (x1 <= x) & (x < x2) & (y1 <= y) & (y < y2)
    masks[:2] = False
    masks[1, 0, 0] = True
    return masks


def _two_sets(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for metric in metrics():
        yield {"masks_true": _blobs(sample, 5), "masks_detection": _blobs(sample, 7), "overlap_metric": metric}


@replaces(IOU, "mask_iou_batch", _two_sets, name="supervision's mask IoU", eager_only=True, keeps=["from_value"])
def _mask_iou(
    original: Original, masks_true: Array, masks_detection: Array, overlap_metric: Any, memory_limit: int
) -> Array:
    first = _countable(masks_true)
    second = first if masks_detection is masks_true else _countable(masks_detection)
    return ops.mask_iou(first, second, mode_of(overlap_metric)).numpy().astype(np.float64)


def _detections(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for metric, columns in zip(metrics(), (5, 6), strict=False):
        rows = np.c_[sample.boxes(30).numpy(), sample.randint(12, 30).numpy() / 12, sample.randint(2, 30).numpy()]
        masks = _blobs(sample, 30)
        yield {"predictions": rows[:, :columns], "masks": masks, "iou_threshold": 0.5, "overlap_metric": metric}


@replaces(
    NMS,
    "_mask_non_max_suppression",
    _detections,
    name="supervision's mask NMS",
    eager_only=True,
    keeps=["_validate_iou_threshold", "from_value"],
)
def _mask_nms(original: Original, predictions: Array, masks: Array, iou_threshold: float, overlap_metric: Any) -> Array:
    library = sys.modules[NMS]
    library._validate_iou_threshold(iou_threshold)
    pixels = _countable(masks)
    order = library._prepare_predictions_for_nms(predictions)[0]
    classes = classes_of(predictions[:, 5]) if predictions.shape[1] > 5 else None
    kept = ops.mask_nms(pixels, shared(scores_for(order)), float(iou_threshold), classes, mode_of(overlap_metric))
    return flags_at(kept.numpy(), len(order))


def _one_set(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for convention in ("inclusive", "exclusive"):
        yield {"masks": _blobs(sample, 6), "coordinate_convention": convention}


@replaces(
    "supervision.detection.shapes.converters",
    "mask_to_xyxy",
    _one_set,
    name="supervision's mask_to_xyxy",
    eager_only=True,
)
def _mask_to_xyxy(original: Original, masks: Array, coordinate_convention: str = "inclusive") -> Array:
    require_arrays(masks)
    require(masks.ndim == 3 and masks.dtype in (bool, np.uint8), "for masks that are not bool or uint8 [N, H, W]")
    require(max(masks.shape[1:]) <= _MOST_PIXELS, "for masks with a side of over 2²⁴ pixels")
    require(coordinate_convention in ("inclusive", "exclusive"), "for another convention")
    boxes = ops.masks_to_boxes(shared(masks)).numpy().astype(int)
    if coordinate_convention == "exclusive":
        has_pixels = boxes.any(1) | masks[:, :1, :1].any((1, 2))  # zeros are also the box of the pixel at the origin
        boxes[has_pixels, 2:] += 1
    return boxes
