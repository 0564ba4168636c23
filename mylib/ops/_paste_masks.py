"""Stretches a mask head's small masks over their boxes in the image."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from mylib.ops._definition import definition
from mylib.ops._mask_routes import tamed, widened
from mylib.ops._sizes import Sizes

__all__ = ["paste_masks"]


def paste_masks(
    masks: Tensor, boxes: Tensor, size: Sizes, threshold: float | None = 0.5, aligned: bool = True
) -> Tensor:
    """Stretches each of a mask head's small masks over its box, as the last step of Mask R-CNN does.

    Args:
        masks: `[N, m, m]` probabilities.
        boxes: `[N, 4]` as `(x1, y1, x2, y2)` in the result's pixels. They get no gradient.
        size: The result's `(H, W)`.
        threshold: A pixel is set at or above it. `None` gives the values, which have a gradient.
        aligned: Sample each pixel's centre, with zeros around the mask, as detectron2 and mmdet do. Otherwise boxes
            snap to whole pixels, as in torchvision's `paste_masks_in_image`.

    Returns:
        `[N, H, W]`: bool, or values in the dtype of `masks`.
    """
    return torch.ops.mylib.paste_masks(masks, boxes, size, threshold, aligned)


def _positions(
    low: Tensor, high: Tensor, pixels: Tensor, side: int, growth: Tensor, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Where each pixel of one axis falls in the mask with its border of zeros, and whether the mask reaches it."""
    if aligned:
        low, high = low.to(pixels.dtype), high.to(pixels.dtype)
        position = (pixels + 0.5 - low) / (high - low) * side + 0.5
        return position, (position > 0) & (position < side + 1) & (high - low).isfinite()
    centre, half = (high + low) / 2, (high - low) / 2 * growth
    first, end = (centre - half).trunc().to(pixels.dtype), (centre + half).trunc().to(pixels.dtype) + 1
    position = (pixels + 0.5 - first) / (end - first) * (side + 2) - 0.5
    return position, (pixels >= first) & (pixels < end) & (end - first).isfinite()


def _stretched(maps: Tensor, position: Tensor, reached: Tensor) -> Tensor:
    """Interpolates the rows of `[N, rows, columns]` at `[N, pixels]`, and transposes: `[N, columns, pixels]`."""
    position = torch.where(reached, position, 0).clamp(min=0)[:, :, None]
    low = position.floor()
    share = (position - low).to(maps.dtype)
    above, below = (
        maps.gather(1, row.long().clamp(max=maps.shape[1] - 1).expand(-1, -1, maps.shape[2])) for row in (low, low + 1)
    )
    return torch.where(reached[:, :, None], above * (1 - share) + below * share, 0).transpose(1, 2)


@definition("paste_masks")
def _paste_masks(
    masks: Tensor, boxes: Tensor, size: Sizes, threshold: float | None = 0.5, aligned: bool = True
) -> Tensor:
    values = pad(widened(masks) if threshold is None else tamed(masks), (1, 1, 1, 1))
    corners = widened(boxes.detach())[:, :, None]
    growth = corners.new_full((), masks.shape[2] + 2) / corners.new_full((), masks.shape[2])
    for axis in (0, 1):
        pixels = torch.arange(size[axis], device=masks.device).to(torch.promote_types(values.dtype, corners.dtype))
        low, high = corners[:, 1 - axis], corners[:, 3 - axis]
        values = _stretched(values, *_positions(low, high, pixels, masks.shape[1 + axis], growth, aligned))
    return (values.to(masks.dtype) if threshold is None else values >= threshold).contiguous()
