"""What supervision's functions on boxes and on masks have in common."""

import sys
from typing import Any

import numpy as np
from torch import Tensor

from mylib.compat.clients import require
from mylib.compat.clients._arrays import Array, require_arrays, shared

IOU = "supervision.detection.overlap.iou"
NMS = "supervision.detection.overlap.nms"


def mode_of(overlap_metric: Any) -> str:
    """mylib's name for a metric. supervision's own function refuses a wrong one."""
    return str(sys.modules[IOU].OverlapMetric.from_value(overlap_metric).value).lower()


def metrics() -> list[Any]:
    return list(sys.modules[IOU].OverlapMetric)


def classes_of(categories: Array) -> Tensor:
    require_arrays(categories)
    require(categories.dtype.kind in "biuf" and categories.itemsize <= 8, "for classes that are not numbers")
    if categories.dtype.kind != "f":
        return shared(categories.astype(np.int64, copy=False))
    require(not np.isnan(categories).any(), "for a class that is NaN")
    return shared(categories)


def flags_at(indices: Array, count: int) -> Array:
    flags = np.zeros(count, dtype=bool)
    flags[indices] = True
    return flags
