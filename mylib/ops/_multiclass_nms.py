"""A detector's whole post-processing in one call of fixed shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from mylib._torch import has, register_namedtuple
from mylib.ops._batching import map_by_folding, register_vmap
from mylib.ops._definition import through_the_cpu

__all__ = ["Detections", "multiclass_nms"]


class Detections(NamedTuple):
    """The result of `multiclass_nms`. Of each image's `max_output` rows, the first `counts[b]` are detections."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    indices: Tensor
    counts: Tensor


# A model that returns it can then be saved by `torch.export`, and a saved result read by `torch.load`.
if has("register_namedtuple"):
    register_namedtuple(Detections, serialized_type_name="mylib.ops.Detections")
torch.serialization.add_safe_globals([Detections])


def multiclass_nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float, max_output: int
) -> Detections:
    """Filters by score, suppresses within each class, and returns the best `max_output` detections of each image.

    Args:
        boxes: [B, N, 4], or [B, N, C, 4] for a box per class, as (x1, y1, x2, y2).
        scores: [B, N, C], in any strides. Among equal scores the lower box index is better, then the lower class.
        iou_threshold: a box is dropped when its IoU with a better one of its class is strictly greater.
        score_threshold: only scores strictly greater take part.
        max_output: the number of rows for each image.

    Returns:
        `boxes` [B, max_output, 4] and `scores` [B, max_output], best first, padded with zeros, and differentiable as
        a gather is; int64 `labels` and `indices` [B, max_output], padded with -1; and int64 `counts` [B].
    """
    result = torch.ops.mylib.multiclass_nms(boxes, scores, iou_threshold, score_threshold, max_output)
    return Detections(result[0], result[1], result[2], result[3], result[4])


register_vmap("multiclass_nms", map_by_folding(0, 1))
register_vmap("_multiclass_nms_backward", map_by_folding(0, 1))
through_the_cpu("_offset_nms", vmap=map_by_folding(0, 1))
