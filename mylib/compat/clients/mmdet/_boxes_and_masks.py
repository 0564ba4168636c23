"""mmdetection's box overlaps and mask pasting."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, replaces, require, require_numbers, widened
from mylib.compat.clients._strides import in_the_originals_order
from mylib.compat.clients._thresholds import rounded

# On a CPU mmdet pastes only up to one pixel around a box. Beyond the box no probability reaches this.
_LOWEST_MASK_THRESHOLD = 0.5


def _sets_of_boxes(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for mode in ("iou", "iof", "giou"):
        for is_aligned in (False, True):
            first, second = (sample.boxes(6).view(2, 3, 4).requires_grad_() for _ in range(2))
            yield {"bboxes1": first, "bboxes2": second, "mode": mode, "is_aligned": is_aligned}


@replaces("mmdet.structures.bbox.bbox_overlaps", "bbox_overlaps", _sets_of_boxes, eager_only=True)
def _bbox_overlaps(
    original: Original, bboxes1: Tensor, bboxes2: Tensor, mode: str, is_aligned: bool, eps: float
) -> Any:
    require(mode in ("iou", "iof", "giou"), f"for mode={mode!r}")
    require(bboxes1.numel() and bboxes2.numel(), "for no boxes")
    require(bboxes1.shape[:-2] == bboxes2.shape[:-2], "for batches of different shapes")
    require(bboxes1.dim() == bboxes2.dim() > 1, "for boxes that are not [..., N, 4]")
    require(not is_aligned or bboxes1.shape == bboxes2.shape, "for boxes that do not pair up")
    require_numbers(eps)
    dtype = float_dtype(bboxes1, bboxes2)
    # mmdet divides by at least eps. A union is as large as either of its boxes, so one set's areas rule that out.
    first, second = torch.stack([_least_area(bboxes1), _least_area(bboxes2)]).tolist()
    divisor = first if mode == "iof" else max(first, second)
    require(first >= 0 and second >= 0 and divisor > 2 * eps, "for inverted boxes, or areas as small as eps")
    if mode == "giou":
        overlaps = ops.generalized_box_iou(bboxes1, bboxes2, paired=is_aligned)
    else:
        overlaps = ops.box_iou(bboxes1, bboxes2, paired=is_aligned, mode=mode)
    return in_the_originals_order(overlaps.to(dtype), original, bboxes1=bboxes1, bboxes2=bboxes2)


def _least_area(boxes: Tensor) -> Tensor:
    """Negative or NaN if any box is inverted or NaN."""
    x1, y1, x2, y2 = widened(boxes.detach()).unbind(-1)
    width, height = x2 - x1, y2 - y1
    return (width * height).where(torch.minimum(width, height) >= 0, -1).min()


def _masks_in_boxes(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for rescale in (False, True):
        yield {
            "self": SimpleNamespace(class_agnostic=not rescale),
            "mask_preds": 4 * sample.randn(3, 2 if rescale else 1, 6, 6),
            "bboxes": sample.boxes(3),
            "labels": sample.randint(2, 3),
            "img_meta": {"scale_factor": (1.25, 0.8), "ori_shape": (22, 17)},
            "rcnn_test_cfg": SimpleNamespace(mask_thr_binary=0.5),
            "rescale": rescale,
        }


@replaces(
    "mmdet.models.roi_heads.mask_heads.fcn_mask_head",
    "FCNMaskHead._predict_by_feat_single",
    _masks_in_boxes,
    flips=1e-3,
    eager_only=True,
)
def _paste_masks(
    original: Original,
    self: Any,
    mask_preds: Tensor,
    bboxes: Tensor,
    labels: Tensor,
    img_meta: dict[str, Any],
    rcnn_test_cfg: Any,
    rescale: bool,
    activate_map: bool,
) -> Tensor:
    threshold = rcnn_test_cfg.mask_thr_binary
    require(threshold >= _LOWEST_MASK_THRESHOLD, f"for mask_thr_binary under {_LOWEST_MASK_THRESHOLD}")
    require(not activate_map, "for activate_map=True")
    require(len(mask_preds), "for no masks")
    require(float_dtype(mask_preds, bboxes) != torch.float64, "for float64")
    require(mask_preds.dim() == 4 and labels.shape == mask_preds.shape[:1], "for labels that do not fit the masks")
    (height, width), factors = img_meta["ori_shape"][:2], img_meta["scale_factor"]
    if not rescale:
        width, height = (round(side * rounded(factors[i], torch.float32)) for i, side in enumerate((width, height)))
    boxes = widened(bboxes) / bboxes.new_tensor(factors, dtype=torch.float32).repeat(2) if rescale else bboxes
    logits = mask_preds[:, 0] if self.class_agnostic else mask_preds[torch.arange(len(labels)), labels]
    pasted = ops.paste_masks(widened(logits).sigmoid(), boxes, (height, width), threshold)
    # mmdet paints a strip for a box that has no width or height.
    if len(thin := (~(boxes[:, 2:] > boxes[:, :2]).all(1)).nonzero()[:, 0]):
        some = {"mask_preds": widened(mask_preds[thin]), "bboxes": widened(bboxes[thin]), "labels": labels[thin]}
        pasted[thin] = original(**some)
    if rescale:  # mmdet's callers rely on this write
        bboxes.copy_(boxes)
    return pasted
