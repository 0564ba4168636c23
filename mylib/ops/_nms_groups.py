"""Which kept box each box is suppressed by, for merging boxes instead of dropping them."""

import torch
from torch import Tensor

from mylib.ops._definition import through_the_cpu

__all__ = ["nms_groups"]


def nms_groups(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None, mode: str = "iou"
) -> Tensor:
    """Runs `nms`, and gives each box the best kept box that suppresses it.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2), or [N, 5] as (cx, cy, w, h, degrees counter-clockwise).
        scores: [N], of any floating dtype. Among equal scores the lower index is better.
        iou_threshold: a box is suppressed when the overlap is strictly greater.
        idxs: [N] classes. If given, a box suppresses only boxes of its class.
        mode: as in `nms`.

    Returns:
        int64 [N]: the index of that kept box, or the box's own index if it is kept.
    """
    return torch.ops.mylib.nms_groups(boxes, scores, iou_threshold, idxs, mode)


through_the_cpu("nms_groups")
