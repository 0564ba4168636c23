"""Turns a model's small maps into full-size masks, stability scores or labels. All resize a map along a route.

A route takes a map to `size=(H, W)`. With `via=(h, w)` it is first resized to that; `crop=(top, left, height, width)`
then cuts a part out; then it is resized to `size`. Each resize is `F.interpolate(mode="bilinear")`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mylib.ops._definition import compute_dtype, definition
from mylib.ops._sizes import Sizes

__all__ = ["assemble_masks", "mask_stability", "resize_argmax", "resize_masks"]


def resize_masks(
    logits: Tensor, size: Sizes, threshold: float | None = 0.0, via: Sizes | None = None, crop: Sizes | None = None
) -> Tensor:
    """Resizes mask logits bilinearly and thresholds them, with no full-size float map in between.

    Args:
        logits: `[N, h, w]`.
        size: The result's `(H, W)`.
        threshold: A pixel is set where its value is greater. `None` gives the values, which have a gradient.
        via: A size that the map is resized to first.
        crop: The `(top, left, height, width)` to cut out after that, and before the resize to `size`.

    Returns:
        `[N, H, W]`: bool, or values in the dtype of `logits`.
    """
    return torch.ops.mylib.resize_masks(logits, size, threshold, via, crop)


def assemble_masks(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    size: Sizes,
    threshold: float | None = 0.0,
    via: Sizes | None = None,
    crop: Sizes | None = None,
) -> Tensor:
    """Instance masks as YOLO makes them: `resize_masks` of a mix of prototypes, inside each box and clear elsewhere.

    Args:
        prototypes: `[C, h, w]`.
        coefficients: `[N, C]`.
        boxes: `[N, 4]` in the result's pixels. Pixel (x, y) is inside if `x1 <= x < x2` and `y1 <= y < y2`.
        size: The result's `(H, W)`.
        threshold: A pixel is set where its value is greater. `None` gives the values, which have gradients for the
            prototypes and the coefficients.
        via: A size that the map is resized to first.
        crop: The `(top, left, height, width)` to cut out after that, and before the resize to `size`.

    Returns:
        `[N, H, W]`: bool, or values in the dtype of the product.
    """
    return torch.ops.mylib.assemble_masks(prototypes, coefficients, boxes, size, threshold, via, crop)


def mask_stability(
    logits: Tensor,
    size: Sizes,
    threshold: float = 0.0,
    offset: float = 1.0,
    via: Sizes | None = None,
    crop: Sizes | None = None,
) -> Tensor:
    """Segment Anything's stability score of resized masks, which are never stored.

    Args:
        logits: `[N, h, w]`.
        size: The `(H, W)` at which pixels are counted.
        threshold: The masks' threshold.
        offset: How far it is moved either way.
        via: A size that the map is resized to first.
        crop: The `(top, left, height, width)` to cut out after that, and before the resize to `size`.

    Returns:
        float32 `[N]`: the pixels above `threshold + offset` over those above `threshold - offset`; 0 if there are none.
    """
    return torch.ops.mylib.mask_stability(logits, size, threshold, offset, via, crop)


def resize_argmax(scores: Tensor, size: Sizes, via: Sizes | None = None, crop: Sizes | None = None) -> Tensor:
    """A semantic map: the best class of each pixel of bilinearly resized scores. Among ties the lowest wins.

    Args:
        scores: `[C, h, w]` or `[B, C, h, w]`. Minus infinity rules a class out.
        size: The result's `(H, W)`.
        via: A size that the map is resized to first.
        crop: The `(top, left, height, width)` to cut out after that, and before the resize to `size`.

    Returns:
        int64 `[H, W]` or `[B, H, W]`.
    """
    return torch.ops.mylib.resize_argmax(scores, size, via, crop)


def widened(tensor: Tensor) -> Tensor:
    """In the dtype that kernels compute in: float64 stays, and all else becomes float32."""
    return tensor.to(compute_dtype(tensor))


def tamed(maps: Tensor) -> Tensor:
    """Widened, as it counts towards a mask or a label: infinity is a number beyond all others.

    A weight of 0 would otherwise make it NaN, which clears a mask and wins a label.
    """
    maps = widened(maps)
    largest = torch.finfo(maps.dtype).max * (1 - 2**-9)
    bounded = maps.clamp(-largest, largest)
    return torch.where(maps.isinf(), bounded * (1 + 2**-10), bounded)


def mixed(prototypes: Tensor, coefficients: Tensor) -> Tensor:
    """`[N, h, w]`, widened."""
    dtype = compute_dtype(prototypes, coefficients)
    return (coefficients.to(dtype) @ prototypes.to(dtype).flatten(1)).unflatten(1, prototypes.shape[1:])


def inside(boxes: Tensor, height: int, width: int) -> Tensor:
    """bool `[N, height, width]`."""
    x1, y1, x2, y2 = widened(boxes)[:, :, None, None].unbind(1)
    x, y = torch.arange(width, device=boxes.device), torch.arange(height, device=boxes.device)[:, None]
    return ((x >= x1) & (x < x2)) & ((y >= y1) & (y < y2))


def _routed(maps: Tensor, size: Sizes, via: Sizes | None, crop: Sizes | None) -> Tensor:
    """`[B, C, h, w]` to `[B, C, H, W]`, widened."""
    maps = widened(maps)
    if via is not None:
        maps = interpolate(maps, list(via), mode="bilinear")
    if crop is not None:
        maps = maps.narrow(2, crop[0], crop[2]).narrow(3, crop[1], crop[3])
    return interpolate(maps, list(size), mode="bilinear")


@definition("resize_masks")
def _resize_masks(
    logits: Tensor, size: Sizes, threshold: float | None = 0.0, via: Sizes | None = None, crop: Sizes | None = None
) -> Tensor:
    if threshold is None:
        return _routed(logits[:, None], size, via, crop)[:, 0].to(logits.dtype)
    return _routed(tamed(logits)[:, None], size, via, crop)[:, 0] > threshold


@definition("assemble_masks")
def _assemble_masks(
    prototypes: Tensor,
    coefficients: Tensor,
    boxes: Tensor,
    size: Sizes,
    threshold: float | None = 0.0,
    via: Sizes | None = None,
    crop: Sizes | None = None,
) -> Tensor:
    masks, wanted = _resize_masks(mixed(prototypes, coefficients), size, threshold, via, crop), inside(boxes, *size)
    if threshold is not None:
        return masks & wanted
    return torch.where(wanted, masks, 0).to(torch.promote_types(prototypes.dtype, coefficients.dtype))


@definition("mask_stability")
def _mask_stability(
    logits: Tensor,
    size: Sizes,
    threshold: float = 0.0,
    offset: float = 1.0,
    via: Sizes | None = None,
    crop: Sizes | None = None,
) -> Tensor:
    values = _routed(tamed(logits)[:, None], size, via, crop)[:, 0]
    sure, possible = ((values > level).sum((1, 2)).float() for level in (threshold + offset, threshold - offset))
    return torch.where(possible > 0, sure / possible, 0)


@definition("resize_argmax")
def _resize_argmax(scores: Tensor, size: Sizes, via: Sizes | None = None, crop: Sizes | None = None) -> Tensor:
    if scores.dim() == 3:
        return _resize_argmax(scores[None], size, via, crop)[0]
    return _routed(tamed(scores), size, via, crop).argmax(1)
