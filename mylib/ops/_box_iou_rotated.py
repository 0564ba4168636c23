"""The overlap of rotated boxes."""

from typing import Any

import torch
from torch import Tensor

from mylib.ops._batching import batch_first, map_by_loop

__all__ = ["box_iou_rotated"]


def box_iou_rotated(boxes1: Tensor, boxes2: Tensor, paired: bool = False) -> Tensor:
    """The intersection over union of rotated boxes. It has no gradient.

    Args:
        boxes1: [N, 5] as (cx, cy, w, h, angle), the angle in degrees counter-clockwise on an image whose y points down.
        boxes2: [M, 5], likewise.
        paired: compare each box with the one in the same row only. M must then equal N.

    Returns:
        [N, M] or, paired, [N], in the wider of the boxes' dtypes; integers count as float32. The IoU is 0 for a box
        with a side that is not positive, and NaN for one that is not finite.
    """
    return torch.ops.mylib.box_iou_rotated(boxes1, boxes2, paired)


@torch.library.register_vmap("mylib::box_iou_rotated")
def _box_iou_rotated_vmap(
    info: Any, in_dims: tuple[Any, ...], boxes1: Tensor, boxes2: Tensor, paired: bool = False
) -> tuple[Tensor, int]:
    op = torch.ops.mylib.box_iou_rotated
    if not paired and in_dims[1] is not None:
        return map_by_loop(op, info, (*in_dims[:2], None), boxes1, boxes2, paired)
    boxes1 = batch_first(boxes1, in_dims[0], info.batch_size)
    if paired:
        boxes2 = batch_first(boxes2, in_dims[1], info.batch_size).flatten(0, 1)
    return op(boxes1.flatten(0, 1), boxes2, paired).unflatten(0, boxes1.shape[:2]), 0
