"""Boxes, overlaps, suppression and connected components of binary masks."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mylib.ops._batching import map_by_folding
from mylib.ops._definition import definition, through_the_cpu
from mylib.ops._nms import fake_kept_indices

__all__ = ["connected_components", "mask_iou", "mask_nms", "masks_to_boxes"]

_MOST_PIXELS_THAT_FLOAT32_COUNTS = 2**24


def masks_to_boxes(masks: Tensor) -> Tensor:
    """The box around each mask, as torchvision gives it.

    Args:
        masks: [N, H, W], bool or of any other dtype with non-zero as set.

    Returns:
        float32 [N, 4] as (x1, y1, x2, y2): the least and the greatest x and y of the set pixels, so a single pixel has
        x1 = x2. An empty mask gives zeros.
    """
    return torch.ops.mylib.masks_to_boxes(masks)


def mask_iou(masks1: Tensor, masks2: Tensor, mode: str = "iou") -> Tensor:
    """The overlap of each of `masks1` with each of `masks2`, from exact counts of pixels.

    Args:
        masks1: [N, H, W], bool or of any other dtype with non-zero as set.
        masks2: [M, H, W], likewise.
        mode: what the shared pixels are divided by: "iou" the union, "iof" the area of the first mask, "ios" the
            smaller area.

    Returns:
        float32 [N, M]; 0 where a mask is empty.
    """
    return torch.ops.mylib.mask_iou(masks1, masks2, mode)


def mask_nms(
    masks: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None, mode: str = "iou"
) -> Tensor:
    """Keeps each mask that no better kept mask overlaps by more than `iou_threshold`.

    Args:
        masks: [N, H, W], bool or of any other dtype with non-zero as set.
        scores: [N], of any floating dtype. Among equal scores the lower index is better.
        iou_threshold: a mask is dropped when the overlap is strictly greater.
        idxs: [N] classes. A mask suppresses only masks with its own value.
        mode: as in `mask_iou`, with the better mask as the first.

    Returns:
        The int64 indices of the kept masks, best first.
    """
    return torch.ops.mylib.mask_nms(masks, scores, iou_threshold, idxs, mode)


def connected_components(masks: Tensor, connectivity: int = 8) -> tuple[Tensor, Tensor]:
    """Numbers the groups of touching pixels in each mask.

    Args:
        masks: [N, H, W], bool or of any other dtype with non-zero as set. H × W is below 2³¹.
        connectivity: 4 if pixels touch only along a side, 8 if at a corner too.

    Returns:
        int32 `(labels, areas)`, each [N, H, W]: the number of each pixel's component, from 1 in the order of their
        first pixels by rows, and how many pixels that component has. Both are 0 on the background.
    """
    return torch.ops.mylib.connected_components(masks, connectivity)


def _first_and_last(flags: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the last true position in each row of `flags`, or zeros."""
    flags = pad(flags.to(torch.int32), (0, 1))  # a row may be empty
    positions = torch.arange(flags.shape[1], device=flags.device)
    last = (flags * positions).amax(1)
    return torch.where(flags > 0, positions, last[:, None]).amin(1), last


@definition("masks_to_boxes", vmap=map_by_folding(0))
def _masks_to_boxes(masks: Tensor) -> Tensor:
    if masks.dim() != 3:  # there are none
        return masks.new_zeros(0, 4, dtype=torch.float32)
    masks = masks.to(torch.bool)
    (x1, x2), (y1, y2) = _first_and_last(masks.any(1)), _first_and_last(masks.any(2))
    return torch.stack([x1, y1, x2, y2], 1).to(torch.float32)


@definition("mask_iou")
def _mask_iou(masks1: Tensor, masks2: Tensor, mode: str) -> Tensor:
    pixels = masks1.shape[1] * masks1.shape[2]
    dtype = torch.float64 if isinstance(pixels, int) and pixels > _MOST_PIXELS_THAT_FLOAT32_COUNTS else torch.float32
    first, second = (masks.to(torch.bool).flatten(1).to(dtype) for masks in (masks1, masks2))
    shared, areas1, areas2 = first @ second.T, first.sum(1)[:, None], second.sum(1)[None]
    whole = areas1 - shared + areas2 if mode == "iou" else areas1 if mode == "iof" else torch.minimum(areas1, areas2)
    return (shared / whole.clamp(min=1)).to(torch.float32)


through_the_cpu("connected_components", vmap=map_by_folding(0))
through_the_cpu("mask_nms", vmap=None)


@torch.library.register_fake("mylib::mask_nms")
def _mask_nms_fake(
    masks: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None, mode: str = "iou"
) -> Tensor:
    torch.ops.mylib._check_mask_nms(masks, scores, idxs, mode)
    return fake_kept_indices(masks, None)
