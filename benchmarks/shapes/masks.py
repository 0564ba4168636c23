"""Random calls of the operators on masks, beside the plain torch that models use, or the usual library."""

from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.models.detection.roi_heads import paste_masks_in_image

from benchmarks.cases.binary_masks import ellipses_in, iou_by_product, mask_nms_by_product
from benchmarks.cases.mask_routes import resized
from benchmarks.shapes.dice import Dice, Draws, Trial, afford, describe
from mylib import ops
from scenes.boxes import random_boxes


def maps_and_size(dice: Dice) -> tuple[Tensor, tuple[int, int], str]:
    count, shape, size = dice.size(300), (dice.size(300), dice.size(300)), (dice.size(1500), dice.size(1500))
    afford(count * shape[0] * shape[1], count * size[0] * size[1])
    maps = dice.image(1, count, *shape)[0]
    return maps, size, f"{describe(maps)} to {size}"


def boxes_in(dice: Dice, count: int, size: tuple[int, ...]) -> Tensor:
    side = dice.size(max(size))
    return random_boxes(count, size[0], size[1], (side / 2, side))


def inside(boxes: Tensor, size: tuple[int, ...]) -> Tensor:
    y, x = (torch.arange(side) for side in size)
    x1, y1, x2, y2 = boxes[:, :, None].unbind(1)
    return ((y >= y1) & (y < y2))[:, :, None] & ((x >= x1) & (x < x2))[:, None]


def resize_masks(dice: Dice) -> Trial:
    maps, size, text = maps_and_size(dice)
    if dice.random() < 0.3:
        return dice.trial(
            f"values at {size}", lambda x: ops.resize_masks(x, size, None), lambda x: resized(x, size), maps
        )
    return Trial(text, partial(ops.resize_masks, maps, size), lambda: resized(maps, size) > 0)


def mask_stability(dice: Dice) -> Trial:
    maps, size, text = maps_and_size(dice)

    def plain() -> Tensor:
        values = resized(maps, size)
        return (values > 1).sum((1, 2)) / (values > -1).sum((1, 2))

    return Trial(text, partial(ops.mask_stability, maps, size), plain)


def resize_argmax(dice: Dice) -> Trial:
    maps, size, text = maps_and_size(dice)
    return Trial(text, partial(ops.resize_argmax, maps, size), lambda: resized(maps, size).argmax(0))


def assemble_masks(dice: Dice) -> Trial:
    (maps, size, text), count = maps_and_size(dice), dice.size(300)
    afford(count * size[0] * size[1], count * maps.numel() / 20)
    weights, boxes = torch.randn(count, len(maps), dtype=maps.dtype), boxes_in(dice, count, size)
    return Trial(
        f"{text}, {count} masks",
        partial(ops.assemble_masks, maps, weights, boxes, size),
        lambda: (resized(torch.tensordot(weights, maps, 1), size) > 0) & inside(boxes, size),
    )


def assembled_mask_loss(dice: Dice) -> Trial:
    maps, count = maps_and_size(dice)[0], dice.size(500)
    afford(4 * count * maps[0].numel(), count * maps.numel() / 20)
    weights, boxes = torch.randn(count, len(maps), dtype=maps.dtype), boxes_in(dice, count, maps.shape[1:])
    targets = torch.rand(count, *maps.shape[1:]).round().to(maps.dtype)

    def plain(maps: Tensor, weights: Tensor) -> Tensor:
        losses = binary_cross_entropy_with_logits(torch.tensordot(weights, maps, 1), targets, reduction="none")
        return (losses * inside(boxes, maps.shape[1:])).sum((1, 2))

    return dice.trial(
        f"{count} masks", partial(ops.assembled_mask_loss, boxes=boxes, targets=targets), plain, maps, weights
    )


def paste_masks(dice: Dice) -> Trial:
    count, side, size = dice.size(100), dice.size(56), (dice.size(1500), dice.size(1500))
    afford(count * size[0] * size[1])
    masks, boxes = torch.rand(count, side, side), boxes_in(dice, count, size)
    ours = partial(ops.paste_masks, masks, boxes, size, aligned=False)
    return Trial(
        f"{describe(masks)} into {size}", ours, lambda: paste_masks_in_image(masks[:, None], boxes, size) >= 0.5
    )


def binary(dice: Dice, size: tuple[int, int] | None = None) -> tuple[Tensor, str]:
    count, size, specks = dice.size(200), size or (dice.size(1500), dice.size(1500)), dice.choice([0, 0, 0.01, 0.5])
    afford(count * size[0] * size[1])
    masks = ellipses_in(boxes_in(dice, count, size), *size) ^ (torch.rand(count, *size) < specks)
    masks = masks.to(dice.choice([torch.bool, torch.bool, torch.uint8, torch.float32]))
    return masks, f"{describe(masks)}, {specks:.0%} specks"


def masks_to_boxes(dice: Dice) -> Trial:
    masks, text = binary(dice)
    return Trial(text, partial(ops.masks_to_boxes, masks), partial(torchvision.ops.masks_to_boxes, masks))


def mask_iou(dice: Dice) -> Trial:
    first, text = binary(dice)
    second, other = binary(dice, (first.shape[1], first.shape[2]))
    return Trial(f"{text}; {other}", partial(ops.mask_iou, first, second), partial(iou_by_product, first, second))


def mask_nms(dice: Dice) -> Trial:
    (masks, text), classes = binary(dice), dice.size(20)
    arguments = masks, torch.rand(len(masks)), 0.5, torch.randint(classes, masks.shape[:1])
    ours, reference = partial(ops.mask_nms, *arguments), partial(mask_nms_by_product, *arguments)
    return Trial(f"{text}, {classes} classes", ours, reference)


def run_lengths(name: str, dice: Dice) -> Trial:
    import pycocotools.mask

    masks, text = binary(dice)

    def encode() -> Any:
        return pycocotools.mask.encode(masks.byte().mT.contiguous().numpy().T)

    if name == "encode_rle":
        return Trial(text, partial(ops.encode_rle, masks), encode)
    rles = encode()
    return Trial(text, partial(ops.decode_rle, rles), partial(pycocotools.mask.decode, rles))


def connected_components(dice: Dice) -> Trial:
    import cv2

    masks, text = binary(dice)

    def by_opencv() -> list[Any]:
        found: Any = map(cv2.connectedComponentsWithStats, masks.byte().numpy())
        return [(labels, stats[:, 4].take(labels)) for _, labels, stats, _ in found]

    return Trial(text, partial(ops.connected_components, masks), by_opencv)


_FROM_MAPS = (resize_masks, mask_stability, resize_argmax, assemble_masks, assembled_mask_loss, paste_masks)
DRAWS: Draws = {
    **{draw.__name__: draw for draw in (*_FROM_MAPS, masks_to_boxes, mask_iou, mask_nms, connected_components)},
    **{name: partial(run_lengths, name) for name in ("encode_rle", "decode_rle")},
}
