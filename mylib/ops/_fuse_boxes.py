"""Weighted boxes fusion, which averages overlapping boxes instead of dropping all but one."""

import torch
from torch import Tensor

from mylib.ops._definition import through_the_cpu
from mylib.ops._nms import fake_kept_indices

__all__ = ["fuse_boxes"]


def fuse_boxes(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None, models: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """From the best score down, each box joins the fused box that it overlaps most, or starts a new one.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2), in any unit, of a floating or integer dtype. One without area is left out.
        scores: [N], of any floating dtype. A box with a negative score is left out.
        iou_threshold: a box joins a fused box when their IoU is strictly greater.
        idxs: [N] classes. If given, only boxes of one class are fused.
        models: how many models or views the boxes come from. A fused box with fewer members gets a lower score.

    Returns:
        `(boxes, scores, idxs)`, best first, without gradients. A box is its members' mean, weighted by score. Its score
        is their mean score times min(members, models) / models. Without `idxs`, the classes are int64 zeros.
    """
    result = torch.ops.mylib.fuse_boxes(boxes, scores, iou_threshold, idxs, models)
    return result[0], result[1], result[2]


through_the_cpu("fuse_boxes", vmap=None)


@torch.library.register_fake("mylib::fuse_boxes")
def _fuse_boxes_fake(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None, models: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    torch.ops.mylib._check_fuse_boxes(boxes, scores, idxs, models)
    rows = fake_kept_indices(boxes, None)
    fused = boxes.new_empty(rows.shape[0], 4, dtype=boxes.dtype if boxes.is_floating_point() else torch.float32)
    return fused, scores.new_empty(rows.shape), rows if idxs is None else idxs.new_empty(rows.shape)
