"""Scenes of xyxy boxes that strain a spatial index, each in its own way."""

import torch
from torch import Tensor

from records import Draw


def _boxes(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def spread(draw: Draw, count: int) -> Tensor:
    return _boxes(draw.uniform(-8, 8, count, 2) * count**0.5, draw.uniform(8, 40, count, 2))


def piled(draw: Draw, count: int) -> Tensor:
    return _boxes(draw.normal(count, 2) * 10, draw.uniform(20, 100, count, 2))


def mixed_sizes(draw: Draw, count: int) -> Tensor:
    sides = 10 ** draw.uniform(-2, 4, count, 1) * draw.uniform(0.7, 1.4, count, 2)
    return _boxes(draw.uniform(0, 1e4, count, 2), sides)


def outliers(draw: Draw, count: int) -> Tensor:
    boxes = spread(draw, count)
    boxes[::97] *= 10 ** draw.uniform(1, 15, len(boxes[::97]), 1)
    boxes[1::211] = torch.tensor([-1.0, -1, 1, 1]) * 10 ** draw.uniform(2, 9, len(boxes[1::211]), 1)
    return boxes


def slivers(draw: Draw, count: int) -> Tensor:
    """A stack of long flat boxes beside a row of tall thin ones: no one shape of cell suits both."""
    across, along = draw.uniform(0, count / 4, count), draw.uniform(0, count, count)
    boxes = torch.stack([along, across, along + 4 * count, across + 1], 1)
    boxes[::2] = -boxes[::2][:, [3, 2, 1, 0]]
    return boxes


def lattice(draw: Draw, count: int) -> Tensor:
    """Small whole numbers: boxes that touch, repeat, have no area, and meet a threshold exactly."""
    corners = draw.indices(int(count**0.5) + 1, count, 2)
    return torch.cat([corners, corners + draw.indices(5, count, 2)], 1).double()


def broken(draw: Draw, count: int) -> Tensor:
    boxes = spread(draw, count)
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 0, 1e-44], dtype=torch.float64)
    return torch.where(draw.uniform(0, 1, count, 4) < 0.05, values[draw.indices(len(values), count, 4)], boxes)


def minute(draw: Draw, count: int) -> Tensor:
    """Areas are denormal in float32."""
    return spread(draw, count) * 3e-24


SCENES = {scene.__name__: scene for scene in (spread, piled, mixed_sizes, outliers, slivers, lattice, broken, minute)}


def turned(draw: Draw, boxes: Tensor) -> Tensor:
    """A scene as rotated boxes, with none, a little or any rotation."""
    angles = draw.uniform(-1, 1, len(boxes), 1) * draw.choice(0, 10, 180)
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2], angles], 1)
