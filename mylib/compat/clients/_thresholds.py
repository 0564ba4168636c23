"""Rounds a threshold as torch does when it compares a tensor with it, but without reading from the device."""

import numpy
import torch


def rounded(threshold: float, dtype: torch.dtype) -> float:
    return float(threshold if dtype == torch.float64 else numpy.float32(float(threshold)))


def just_below(threshold: float, dtype: torch.dtype) -> float:
    """A value of that dtype is above the result exactly if it is at least `threshold`."""
    kind = numpy.float64 if dtype == torch.float64 else numpy.float32
    return float(numpy.nextafter(kind(float(threshold)), kind("-inf")))
