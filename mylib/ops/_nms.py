"""Non-maximum suppression of upright boxes."""

import torch
from torch import Tensor

from mylib import _torch

__all__ = ["batched_nms", "nms"]


def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None, mode: str = "iou"
) -> Tensor:
    """Keeps each box that no better kept box overlaps by an IoU above `iou_threshold`.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2), of a floating or integer dtype.
        scores: [N], of any floating dtype. Among equal scores the lower index is better.
        iou_threshold: a box is dropped when the IoU is strictly greater.
        max_output: stop after this many boxes. The result is that of `nms(...)[:max_output]`, found sooner.
        mode: what the intersection is divided by: "iou" the union, "iof" the kept box's area, "ios" the smaller area.

    Returns:
        The int64 indices of the kept boxes, best first.
    """
    return torch.ops.mylib.nms(boxes, scores, iou_threshold, max_output, mode)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None, mode: str = "iou"
) -> Tensor:
    """`nms` within each class: a box suppresses only boxes with the same value in `idxs`.

    If `boxes` has no elements the result is empty, whatever its shape and `scores`, `idxs` and `iou_threshold` are.

    Args:
        boxes: [N, 4] as (x1, y1, x2, y2), of a floating or integer dtype.
        scores: [N], of any floating dtype. Among equal scores the lower index is better.
        idxs: [N] classes. Any values will do; they are only compared with each other.
        iou_threshold: a box is dropped when the IoU is strictly greater.
        max_output: stop after this many boxes, counted over all classes.
        mode: as in `nms`.

    Returns:
        The int64 indices of the kept boxes of all classes, best first.
    """
    if _is_known_empty(boxes):
        boxes, scores, idxs = boxes.new_empty(0, 4), boxes.new_empty(0, dtype=torch.float32), boxes.new_empty(0)
        iou_threshold = 0.0
    return torch.ops.mylib.batched_nms(boxes, scores, idxs, iou_threshold, max_output, mode)


def _is_known_empty(boxes: Tensor) -> bool:
    """False for a count that a tracer must leave open."""
    if not torch.jit.is_scripting():
        if not isinstance(boxes, Tensor):
            return False
        if torch.compiler.is_compiling():
            return _torch.statically_known_true(boxes.numel() == 0)
        if not isinstance(boxes.numel(), int):
            return False
    return boxes.numel() == 0


def fake_kept_indices(boxes: Tensor, max_output: int | None) -> Tensor:
    """Indices of a length that only the data can tell. A meta tensor never gets data, so it has the upper bound."""
    if boxes.is_meta:
        length = boxes.shape[0] if max_output is None else torch.sym_min(boxes.shape[0], max_output)
    else:
        length = torch.library.get_ctx().new_dynamic_size()
    return boxes.new_empty(length, dtype=torch.int64)


@torch.library.register_fake("mylib::nms")
def _nms_fake(
    boxes: Tensor, scores: Tensor, iou_threshold: float, max_output: int | None = None, mode: str = "iou"
) -> Tensor:
    torch.ops.mylib._check_nms("nms", boxes, False, scores, None, max_output, mode)
    return fake_kept_indices(boxes, max_output)


@torch.library.register_fake("mylib::batched_nms")
def _batched_nms_fake(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, max_output: int | None = None, mode: str = "iou"
) -> Tensor:
    torch.ops.mylib._check_nms("batched_nms", boxes, False, scores, idxs, max_output, mode)
    return fake_kept_indices(boxes, max_output)
