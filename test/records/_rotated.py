"""Rotated boxes as shapely polygons: the exact reference."""

import math
import unittest

import numpy as np
import torch
from torch import Tensor

from records import Draw
from records._nms import clustered

try:
    import shapely
except ImportError:  # a GPU machine may lack it, and can still run the tests that need no reference
    shapely = None


def rotated_detections(draw: Draw, count: int, canvas: float = 200) -> Tensor:
    angles = draw.uniform(-1, 1, count, 1) * draw.choice(15, 400)
    return torch.cat([clustered(draw, count, canvas), angles], 1)


def _polygons(boxes: np.ndarray) -> np.ndarray:
    x, y, width, height, degrees = boxes.T[:, :, None]
    cos, sin = np.cos(np.radians(np.fmod(degrees, 360))), np.sin(np.radians(np.fmod(degrees, 360)))
    along, across = width / 2 * np.array([-1, 1, 1, -1]), height / 2 * np.array([-1, -1, 1, 1])
    return shapely.polygons(np.stack([x + along * cos + across * sin, y - along * sin + across * cos], -1))


def plain_iou(boxes1: Tensor, boxes2: Tensor, paired: bool = False, mode: str = "iou") -> Tensor:
    first, second = boxes1.detach().double(), boxes2.detach().double()
    if shapely is None:
        raise unittest.SkipTest("the reference for rotated IoU needs shapely")
    first, second = torch.broadcast_tensors(first if paired else first[:, None], second)
    pairs = torch.stack([first, second], -2)
    finite = ((pairs[..., :4].abs().sum(-1) < 1e150) & pairs[..., 4].isfinite()).all(-1)
    solid = ((pairs[..., 2] > 0) & (pairs[..., 2] * pairs[..., 3] > 0)).all(-1)
    near = (first - second)[..., :2].norm(dim=-1) <= pairs[..., 2:4].sum((-1, -2)) / 2
    chosen = finite & solid & near

    pairs = pairs[chosen]
    pairs[..., :2] -= pairs[:, :1, :2].clone()  # corners far from the origin would lose their digits
    pairs[..., :4] /= pairs[..., 2:4].amax((1, 2), keepdim=True)
    # The corners of a sliver would coincide, so it is thickened, and the shared area is scaled back.
    areas = pairs[..., 2:4].prod(-1)
    pairs[..., 2:4] = pairs[..., 2:4].maximum(1e-12 * pairs[..., 2:4].amax(2, keepdim=True).amin(1, keepdim=True))
    thinning = (areas / pairs[..., 2:4].prod(-1)).amin(-1)
    shared = shapely.area(shapely.intersection(_polygons(pairs[:, 0].numpy()), _polygons(pairs[:, 1].numpy())))
    shared = torch.from_numpy(shared) * thinning
    ious = torch.where(finite, 0, math.nan).double()
    whole = {"iou": areas.sum(-1) - shared, "iof": areas[:, 0], "ios": areas.amin(-1)}[mode]
    ious[chosen] = (shared / whole).nan_to_num(0)
    return ious
