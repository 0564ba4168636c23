"""The suppression of YOLACT, which YOLO uses for rotated boxes."""

from array import array

import torch
from torch import Tensor

from mylib.ops import _box_formulas as formulas
from mylib.ops._definition import compute_dtype, definition
from mylib.ops._nms import fake_kept_indices

__all__ = ["fast_nms"]


def fast_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    idxs: Tensor | None = None,
    max_output: int | None = None,
    metric: str = "iou",
) -> Tensor:
    """Keeps each box that no better box, kept or not, overlaps by more than `iou_threshold`.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2), or [N, 5] as (cx, cy, w, h, degrees counter-clockwise).
        scores: [N], of any floating dtype. Among equal scores the lower index is better.
        iou_threshold: a box is dropped when the overlap is strictly greater.
        idxs: [N] classes. If given, a box suppresses only boxes of its class.
        max_output: stop after this many boxes, counted over all classes.
        metric: "iou" or, for rotated boxes, "probiou": the overlap that `box_probiou` gives.

    Returns:
        The int64 indices of the kept boxes, best first.
    """
    return torch.ops.mylib.fast_nms(boxes, scores, iou_threshold, idxs, max_output, metric)


@torch.library.register_fake("mylib::fast_nms")
def _fast_nms_fake(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    idxs: Tensor | None = None,
    max_output: int | None = None,
    metric: str = "iou",
) -> Tensor:
    torch.ops.mylib._check_fast_nms(boxes, scores, idxs, max_output, metric)
    return fake_kept_indices(boxes, max_output)


def _overlaps(boxes: Tensor, metric: str) -> Tensor:
    boxes = boxes.to(compute_dtype(boxes))
    if metric == "probiou":
        return formulas.probiou(*formulas.lined_up(boxes, boxes, paired=False))
    if boxes.shape[1] == 5:
        return formulas.rotated_iou(*formulas.lined_up(boxes, boxes, paired=False, widest=True)).to(boxes.dtype)
    shared, first, second = formulas.areas(*formulas.lined_up(boxes, boxes, paired=False))
    return shared / (first + second - shared)


def _exceeds(overlaps: Tensor, threshold: float) -> Tensor:
    """Against the threshold as a double. torch would round it to the tensor's dtype."""
    rounded = threshold if overlaps.dtype == torch.float64 else array("f", [threshold])[0]
    return overlaps >= rounded if rounded > threshold else overlaps > rounded


@definition("fast_nms", vmap=None)
def _fast_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None, max_output: int | None, metric: str
) -> Tensor:
    order = scores.sort(descending=True, stable=True).indices
    if boxes.dim() == 1:  # there are none
        return order
    hits = _exceeds(_overlaps(boxes.detach()[order], metric), iou_threshold)
    if idxs is not None:
        classes = idxs[order]
        unknown = classes != classes
        hits = hits & ((classes[:, None] == classes) | (unknown[:, None] & unknown))
    ranks = torch.arange(order.shape[0], device=order.device)
    kept = order[~(hits & (ranks[:, None] < ranks)).any(0)]
    return kept if max_output is None else kept[:max_output]
