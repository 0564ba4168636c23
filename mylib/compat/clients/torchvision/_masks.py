"""Boxes around masks, and Mask R-CNN's pasting."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, replaces, require, widened_on_cuda


def _sparse_masks(sample: Sample, owner: Any) -> Iterator[Arguments]:
    masks = sample.rand(4, 7, 9) > 0.9
    masks[:, 3, 4] = True
    yield {"masks": masks}


@replaces("torchvision.ops", "masks_to_boxes", _sparse_masks)
def _masks_to_boxes(original: Original, masks: Tensor) -> Tensor:
    return ops.masks_to_boxes(masks) if masks.numel() else original()  # it gives no rows for masks without pixels


def _small_masks(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {"masks": sample.rand(5, 1, 4, 4).requires_grad_(), "boxes": sample.boxes(5) - 2, "img_shape": (14, 15)}


@replaces("torchvision.models.detection.roi_heads", "paste_masks_in_image", _small_masks)
def _paste(original: Original, masks: Tensor, boxes: Tensor, img_shape: Sequence[int], padding: int) -> Tensor:
    require(padding == 1, "for a padding other than 1")
    require(masks.dim() == 4 and masks.shape[2] == masks.shape[3], "for masks that are not square")
    require(masks.shape[1] == 1 and len(img_shape) == 2, "for several masks in a box, or a size that is not (H, W)")
    float_dtype(masks, boxes)
    dtype = widened_on_cuda(masks.dtype, masks) if len(masks) else masks.dtype
    return ops.paste_masks(masks[:, 0].to(dtype), boxes, list(img_shape), threshold=None, aligned=False)[:, None]
