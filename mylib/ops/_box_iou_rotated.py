"""The overlap of rotated boxes."""

from typing import Any

import torch
from torch import Tensor

from mylib.ops._batching import map_by_folding, register_vmap

__all__ = ["box_iou_rotated"]


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, paired: bool = False, mode: str = "iou") -> Tensor:
    """The intersection over union of rotated boxes. It has no gradient.

    Args:
        boxes1: [N, 5] as (cx, cy, w, h, angle), the angle in degrees counter-clockwise on an image whose y points down.
        boxes2: [M, 5], likewise.
        paired: compare each box with the one in the same row only. M must then equal N.
        mode: as in `box_iou`.

    Returns:
        [N, M] or, paired, [N], in the wider of the boxes' dtypes; integers count as float32. The IoU is 0 for a box
        with a side that is not positive, and NaN for one that is not finite.
    """
    return torch.ops.mylib.box_iou_rotated(boxes1, boxes2, paired, mode)


def _vmap(op: Any, info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    paired = len(args) > 2 and args[2]
    return (map_by_folding(0, 1) if paired else map_by_folding(0))(op, info, in_dims, *args)


register_vmap("box_iou_rotated", _vmap)
