"""Non-maximum suppression of rotated boxes."""

import torch
from torch import Tensor

from mylib.ops._nms import fake_kept_indices

__all__ = ["nms_rotated"]


def nms_rotated(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None, max_output: int | None = None
) -> Tensor:
    """`nms` on the IoU that `box_iou_rotated` gives.

    Args:
        boxes: [N, 5] as (cx, cy, w, h, angle), the angle in degrees counter-clockwise on an image whose y points down.
        scores: [N], of any floating dtype. Among equal scores the lower index is better.
        iou_threshold: a box is dropped when the IoU is strictly greater.
        idxs: [N] classes. If given, a box suppresses only boxes of its class.
        max_output: stop after this many boxes, counted over all classes.

    Returns:
        The int64 indices of the kept boxes, best first.
    """
    return torch.ops.mylib.nms_rotated(boxes, scores, iou_threshold, idxs, max_output)


@torch.library.register_fake("mylib::nms_rotated")
def _nms_rotated_fake(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None, max_output: int | None = None
) -> Tensor:
    torch.ops.mylib._check_nms("nms_rotated", boxes, True, scores, idxs, max_output)
    return fake_kept_indices(boxes, max_output)
