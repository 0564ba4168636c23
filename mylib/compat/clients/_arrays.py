"""For libraries that compute in NumPy: sharing their arrays with torch, and restating their thresholds for mylib."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mylib.compat.clients import require

Array = np.ndarray[Any, Any]

# Below this, float64 holds every integer and float32 holds every area.
_LARGEST_COORDINATE = 2.0**53


def shared(array: Array) -> Tensor:
    """A tensor on the array's memory, to be read only. It is a copy only if torch cannot describe that memory."""
    has_whole_strides = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (has_whole_strides and array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:  # torch would warn that someone might write to it
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def require_arrays(*values: object) -> None:
    """A subclass, such as a masked array, has arithmetic of its own."""
    require(all(type(value) is np.ndarray for value in values), "for anything but plain NumPy arrays")


def require_coordinates(array: Array) -> None:
    require(array.dtype.kind in "iuf" and array.itemsize <= 8, f"for coordinates of dtype {array.dtype}")
    lowest, highest = float(array.min(initial=0)), float(array.max(initial=0))
    require(lowest > -_LARGEST_COORDINATE and highest < _LARGEST_COORDINATE, "for coordinates that are huge or NaN")


def falling_scores(count: int) -> Array:
    """Scores under which mylib takes boxes in the order in which they come, so that a library's own order holds."""
    return np.arange(count, 0, -1, dtype=np.float32 if count < 2**24 else np.float64)


def scores_for(order: Array) -> Array:
    """Scores under which mylib takes boxes in this order."""
    falling = falling_scores(len(order))
    scores = np.empty_like(falling)
    scores[order] = falling
    return scores


def just_below(limit: float) -> float:
    """The threshold that a number exceeds exactly when it reaches `limit`."""
    return math.nextafter(limit, -math.inf)


def before_rounding(threshold: float) -> float:
    """The threshold that a float64 exceeds exactly when, rounded to float32, it exceeds `threshold`."""
    below = np.float32(threshold)
    if float(below) > threshold:
        below = np.nextafter(below, np.float32(-np.inf))
    above = np.nextafter(below, np.float32(np.inf))
    middle = (float(below) + float(above)) / 2
    return just_below(middle) if np.float32(middle) == above else middle
