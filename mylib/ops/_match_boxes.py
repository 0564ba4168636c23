"""The matching of anchors to true boxes by their IoU."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mylib.ops._box_formulas import iou
from mylib.ops._definition import compute_dtype, definition

__all__ = ["match_boxes"]

_BACKGROUND, _IGNORED = -1, -2


def match_boxes(
    truth: Tensor, anchors: Tensor, high_threshold: float, low_threshold: float, allow_low_quality: bool = False
) -> tuple[Tensor, Tensor]:
    """What torchvision's `Matcher` gives on `box_iou(truth, anchors)`, without that matrix.

    Args:
        truth: [G, 4] as (x1, y1, x2, y2).
        anchors: [A, 4], likewise.
        high_threshold: an anchor whose best IoU is at least this gets the index of that true box, the lowest of equals.
        low_threshold: one whose best IoU is less gets -1, for background; one in between gets -2, to be ignored.
        allow_low_quality: the anchors that overlap a true box most get their best box whatever its IoU. A true box
            that overlaps no anchor claims none, where torchvision gives it all.

    Returns:
        The int64 matches and each anchor's best IoU, both [A]. The IoU is float64 if an input is, and otherwise
        float32. It has no gradient.
    """
    return torch.ops.mylib.match_boxes(truth, anchors, high_threshold, low_threshold, allow_low_quality)


@definition("match_boxes")
def _match_boxes(
    truth: Tensor, anchors: Tensor, high_threshold: float, low_threshold: float, allow_low_quality: bool
) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(truth, anchors)
    ious = iou(truth.detach().to(dtype)[:, None], anchors.detach().to(dtype))
    # A row or a column below any IoU gives empty input a maximum.
    best_iou, best = pad(ious.T, (0, 1), value=-1).max(1)  # torch 2.9 cannot pad an empty dimension by 0
    matches = best.masked_fill(best_iou < high_threshold, _IGNORED).masked_fill(best_iou < low_threshold, _BACKGROUND)
    if allow_low_quality:
        peaks = pad(ious, (0, 1), value=-1).amax(1, keepdim=True)
        matches = best.where(((ious == peaks) & (peaks > 0)).any(0), matches)
    return matches.masked_fill(best_iou < 0, _BACKGROUND), best_iou.clamp(min=0)
