"""rfdetr's post-processing, which resizes the masks of the best queries to the image's size."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, replaces, require

_PIXELS_NEAR_ZERO = 1e-5


def _chosen_queries(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for threshold in (None, 0.5, 1.0):
        yield {
            "out_masks": sample.randn(2, 5, 6, 8),
            "scores": sample.rand(2, 4),
            "labels": sample.randint(3, 2, 4),
            "boxes": sample.boxes(8).view(2, 4, 4),
            "topk_boxes": sample.randint(5, 2, 4),
            "target_sizes": torch.tensor([[21, 30], [5, 7]]),
            "score_threshold": threshold,
        }


@replaces(
    "rfdetr.models.postprocess",
    "PostProcess._postprocess_masks",
    _chosen_queries,
    flips=_PIXELS_NEAR_ZERO,
    eager_only=True,
)
def _resize(
    original: Original,
    out_masks: Tensor,
    scores: Tensor,
    labels: Tensor,
    boxes: Tensor,
    topk_boxes: Tensor,
    target_sizes: Tensor,
    upsample_masks_to_image_size: bool = True,
    score_threshold: float | None = None,
) -> list[dict[str, Tensor]]:
    require(upsample_masks_to_image_size, "for masks that keep their size, where there is nothing to gain")
    float_dtype(out_masks)
    results = []
    for logits, size, *columns in zip(out_masks, target_sizes.tolist(), scores, labels, boxes, topk_boxes, strict=True):
        if score_threshold is not None:
            (kept,) = (columns[0] > score_threshold).nonzero(as_tuple=True)
            columns = [column[kept] for column in columns]
        masks = ops.resize_masks(logits.index_select(0, columns[3]), [int(side) for side in size])
        results.append(dict(zip(("scores", "labels", "boxes", "masks"), (*columns[:3], masks[:, None]), strict=True)))
    return results
