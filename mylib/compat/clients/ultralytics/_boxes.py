"""ultralytics' conventions for boxes, and samples in them."""

import math

import torch
from torch import Tensor

from mylib.compat.clients import Sample, widened

EPS = 1e-7
"""What its overlaps add to their divisors."""


def corners_of(centred: Tensor, dim: int = -1) -> Tensor:
    """From (cx, cy, w, h)."""
    centre, sides = centred.chunk(2, dim)
    return torch.cat([centre.sub(sides, alpha=0.5), centre.add(sides, alpha=0.5)], dim)


def in_degrees(rotated: Tensor) -> Tensor:
    """From clockwise radians, and in at least float32."""
    rotated = widened(rotated)
    return torch.cat([rotated[..., :-1], rotated[..., -1:] * (-180 / math.pi)], -1)


def centred_boxes(sample: Sample, count: int, side: float = 20.0, rotated: bool = False) -> Tensor:
    """Many of them overlap."""
    angles = math.pi * sample.rand(count, int(rotated))
    return torch.cat(
        [side * (0.25 + 0.5 * sample.rand(count, 2)), side * (0.2 + 0.5 * sample.rand(count, 2)), angles], 1
    )
