"""sahi: the NMS and the greedy merging that join the detections of an image's slices, on each of its backends.

The backends follow one rule: an overlap that reaches the threshold is a match, and equal scores go by the coordinates.
They round differently, and each changes its rounding for long lists, so a replacement says how its backend computes.
"""

import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require
from mylib.compat.clients._arrays import (
    Array,
    before_rounding,
    falling_scores,
    just_below,
    require_arrays,
    require_coordinates,
    shared,
)

OLDEST_RELEASE = "0.12.8"

_BACKEND = "sahi.postprocess._{}_backend"
_COMBINE = "sahi.postprocess.combine"
_KEEPS = ["should_use_sparse", "_should_use_numba_sparse"]


class _Ranked(NamedTuple):
    """A call, with its boxes best first."""

    predictions: Array
    order: Array
    boxes: Array
    metric: str
    threshold: Any

    def is_long(self) -> bool:
        return bool(sys.modules[_BACKEND.format("numpy")].should_use_sparse(len(self.order), self.threshold))

    def leaders(self, computed: Any, compared: Any) -> Array:
        """For each rank, that of the kept box that takes it, with overlaps computed and compared in these dtypes."""
        limit = just_below(float(np.result_type(np.empty(0, compared), self.threshold).type(self.threshold)))
        limit = before_rounding(limit) if compared == np.float32 else limit
        boxes, scores = self.boxes.astype(computed, copy=False), falling_scores(len(self.order))
        return ops.nms_groups(shared(boxes), shared(scores), limit, mode=self.metric.lower()).numpy()


def _ranked(predictions: Array, metric: str, threshold: Any) -> _Ranked:
    require_arrays(predictions)
    require(predictions.ndim == 2 and predictions.shape[1] >= 5, "for predictions that are not [N, 6]")
    require(predictions.dtype in (np.float32, np.float64), "for predictions that are not float32 or float64")
    require(metric in ("IOU", "IOS"), "for another metric")
    require(1e-30 < threshold <= 1, "for a threshold that all pairs reach, or none")
    keys = -predictions[:, 4]
    order = keys.argsort()
    in_order = keys[order]
    if not (in_order[:-1] < in_order[1:]).all():
        order = np.lexsort((*predictions.T[3::-1], keys))
    boxes = predictions[:, :4].take(order, 0)
    require_coordinates(boxes)
    return _Ranked(predictions, order, boxes, metric, threshold)


def _as_numpy_does(call: _Ranked) -> Array:
    return call.leaders(call.boxes.dtype, call.boxes.dtype if call.is_long() else np.float32)


def _as_numba_does(call: _Ranked) -> Array:
    """It hands a long list with few overlaps to NumPy. Asking whether it would costs more than trying both ways."""
    leaders = call.leaders(np.float64, np.float64)
    if call.is_long() and not np.array_equal(leaders, by_numpy := _as_numpy_does(call)):
        backend = sys.modules[_BACKEND.format("numba")]
        return by_numpy if backend._should_use_numba_sparse(call.predictions, call.metric, call.threshold) else leaders
    return leaders


def _as_torchvision_does(call: _Ranked) -> Array:
    return _as_numpy_does(call) if call.is_long() else call.leaders(np.float32, np.float32)


_LEADERS = {"numpy": _as_numpy_does, "numba": _as_numba_does, "torchvision": _as_torchvision_does}


def _kept(order: Array, leaders: Array) -> list[int]:
    return order[leaders == np.arange(len(order))].tolist()


def _merge_lists(order: Array, leaders: Array) -> dict[int, list[int]]:
    count = len(order)
    by_group = np.sort(leaders * count + np.arange(count)) % count  # each kept box, and then those that it takes
    starts, indices = np.flatnonzero(leaders[by_group] == by_group).tolist(), order[by_group].tolist()
    return {indices[start]: indices[start + 1 : end] for start, end in pairwise([*starts, count])}


def _predictions(sample: Sample, owner: Any) -> Iterator[Arguments]:
    """Small whole numbers give overlaps that are exactly at the threshold, and equal scores."""
    for metric, threshold in [("IOU", 0.4), ("IOS", 0.5)]:
        rows = np.c_[sample.boxes(40, 12).round().numpy(), sample.randint(3, 40, 2).numpy()].astype(np.float32)
        rows[0, :4] += 100  # it meets no other
        yield {"predictions": rows, "match_metric": metric, "match_threshold": threshold}


def _switch(backend: str) -> None:
    module, leaders_of = _BACKEND.format(backend), _LEADERS[backend]

    @replaces(module, f"nms_{backend}", _predictions, name="sahi's NMS", eager_only=True, keeps=_KEEPS)
    def nms(original: Original, predictions: Array, match_metric: str, match_threshold: float) -> list[int]:
        call = _ranked(predictions, match_metric, match_threshold)
        if backend == "torchvision" and match_metric == "IOU":  # torchvision's own NMS, with its rule and its ties
            rows = shared(predictions).float()
            return ops.nms(rows[:, :4], rows[:, 4], float(match_threshold)).tolist()
        return _kept(call.order, leaders_of(call))

    @replaces(
        module, f"greedy_nmm_{backend}", _predictions, name="sahi's greedy merging", eager_only=True, keeps=_KEEPS
    )
    def merge(
        original: Original, predictions: Array, match_metric: str, match_threshold: float
    ) -> dict[int, list[int]]:
        call = _ranked(predictions, match_metric, match_threshold)
        return _merge_lists(call.order, leaders_of(call))


for _backend in _LEADERS:
    _switch(_backend)


@replaces(
    _COMBINE,
    "batched_greedy_nmm",
    _predictions,
    name="sahi's greedy merging by class",
    eager_only=True,
    keeps=[*_KEEPS, "resolve_backend"],
    bypasses=[f"{_BACKEND.format(backend)}.greedy_nmm_{backend}" for backend in _LEADERS],
)
def _merge_by_class(
    original: Original, predictions: Array, match_metric: str, match_threshold: float
) -> dict[int, list[int]]:
    """Building the lists is most of the time, and sahi would build each twice, to renumber its boxes."""
    require_arrays(predictions)
    require(predictions.ndim == 2 and predictions.shape[1] >= 6, "for predictions that are not [N, 6]")
    backend = sys.modules[_COMBINE].resolve_backend()
    require(backend in _LEADERS, "for another backend")
    if _BACKEND.format(backend) not in sys.modules:  # sahi imports it on first use
        return original()
    classes, merged = predictions[:, 5], {}
    for label in np.unique(classes):
        rows = np.flatnonzero(classes == label)
        call = _ranked(predictions.take(rows, 0), match_metric, match_threshold)
        merged.update(_merge_lists(rows[call.order], _LEADERS[backend](call)))
    return merged
