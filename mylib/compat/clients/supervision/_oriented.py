"""Oriented boxes, which supervision holds as four corners.

mylib measures those that are rectangles. Any other quadrilateral, such as a box whose corners were rounded to whole
pixels, keeps supervision's own code for its row or column of the result.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require
from mylib.compat.clients._arrays import Array, require_arrays, require_coordinates, shared
from mylib.compat.clients.supervision._shared import IOU, metrics, mode_of

# How far a corner may lie from a rectangle's, as a share of the shorter side. An overlap moves by about as much.
_MOST_MISFIT = 2e-5


def _as_rectangles(corners: Array) -> tuple[Array, Array]:
    """Rows of (cx, cy, w, h, degrees), and which quadrilaterals they do not fit."""
    require_arrays(corners)
    require(corners.shape[1:] in ((4, 2), (8,)), "for boxes that are not [N, 4, 2] or [N, 8]")
    require_coordinates(corners)
    a, b, c, d = np.ascontiguousarray(corners, np.float64).reshape(-1, 8).view(np.complex128).T
    one, other = ((b - a) + (c - d)) / 2, ((d - a) + (c - b)) / 2
    # The longer side gives the more exact angle.
    along, across = np.where(abs(one) < abs(other), [other, one], [one, other])
    width, centre = abs(along), (a + b + c + d) / 4
    upright = across * along.conj() / np.maximum(width, np.finfo(np.float64).tiny)
    height, misfit = abs(upright.imag), abs(upright.real) / 2 + abs((a - b) + (c - d)) / 4
    rows = np.stack([centre.real, centre.imag, width, height, -np.angle(along, deg=True)], 1)
    return rows, misfit > _MOST_MISFIT * height


def _corners(sample: Sample, count: int) -> Array:
    """The first is no rectangle."""
    x, y, width, height, angle = sample.rand(5, count, 1).double().numpy()
    offsets = (4 + 8 * width) * np.array([-1, 1, 1, -1]) + (2 + 4 * height) * np.array([-1j, -1j, 1j, 1j])
    points = 20 * (x + 1j * y) + offsets * np.exp(6j * angle)
    points[0, 0] += 0.5
    return np.stack([points.real, points.imag], 2).astype(np.float32)


def _two_sets(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for metric in metrics():
        first, second = _corners(sample, 6), _corners(sample, 7).reshape(-1, 8)
        yield {"boxes_true": first, "boxes_detection": second, "overlap_metric": metric}


def _in_float32(overlaps: Array, arguments: Arguments) -> Array:
    """supervision returns float64, but clips the polygons in float32."""
    return overlaps.astype(np.float32)


@replaces(
    IOU,
    "oriented_box_iou_batch",
    _two_sets,
    name="supervision's oriented IoU",
    eager_only=True,
    keeps=["from_value"],
    compared_as=_in_float32,
)
def _oriented_iou(original: Original, boxes_true: Array, boxes_detection: Array, overlap_metric: Any) -> Array:
    first, odd_rows = fitted = _as_rectangles(boxes_true)
    second, odd_columns = fitted if boxes_detection is boxes_true else _as_rectangles(boxes_detection)
    few_are_odd = all(4 * odd.sum() <= len(odd) for odd in (odd_rows, odd_columns))
    require(few_are_odd, "for corners that are not those of rectangles")
    overlaps = ops.box_iou_rotated(shared(first), shared(second), mode=mode_of(overlap_metric)).numpy()
    if odd_rows.any():
        overlaps[odd_rows] = original(boxes_true=boxes_true[odd_rows])
    if boxes_detection is boxes_true:
        overlaps[:, odd_rows] = overlaps[odd_rows].T
    elif odd_columns.any():
        overlaps[:, odd_columns] = original(boxes_detection=boxes_detection[odd_columns])
    return overlaps
