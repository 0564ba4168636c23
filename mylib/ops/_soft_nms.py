"""Soft NMS, which lowers the scores of overlapping boxes instead of dropping them."""

import torch
from torch import Tensor

from mylib.ops._nms import fake_kept_indices

__all__ = ["soft_nms"]


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    score_threshold: float = 1e-3,
    method: str = "linear",
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes the best box, lowers the scores of those that it overlaps, and repeats.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2), of a floating or integer dtype.
        scores: [N], of any floating dtype. Among equal scores the lower index is better.
        iou_threshold: for "linear", the IoU above which a score is lowered.
        sigma: for "gaussian", the width of the decay.
        score_threshold: a box is dropped once its score is under this.
        method: "linear" multiplies a score by 1 - IoU, "gaussian" by exp(-IoU² / sigma).
        idxs: [N] classes. If given, a box affects only boxes of its class.
        max_output: stop after this many boxes.

    Returns:
        The int64 indices of the boxes taken, best first, and their lowered scores, which have no gradient.
    """
    result = torch.ops.mylib.soft_nms(boxes, scores, iou_threshold, sigma, score_threshold, method, idxs, max_output)
    return result[0], result[1]


@torch.library.register_fake("mylib::soft_nms")
def _soft_nms_fake(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    score_threshold: float = 1e-3,
    method: str = "linear",
    idxs: Tensor | None = None,
    max_output: int | None = None,
) -> tuple[Tensor, Tensor]:
    torch.ops.mylib._check_soft_nms(boxes, scores, sigma, method, idxs, max_output)
    indices = fake_kept_indices(boxes, max_output)
    return indices, scores.new_empty(indices.shape)
