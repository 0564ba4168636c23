"""Samples, bad inputs and plain references for the operators on binary masks."""

import torch
from torch import Tensor

from mylib.ops._definition import definition_of
from records import BadInput, Draw
from records._nms import greedy


def mask_size(draw: Draw) -> tuple[int, int]:
    """Widths reach past two words of 64 pixels."""
    return draw.extent(5, 12, 120), draw.choice(draw.extent(6, 150, 300), draw.extent(6, 40, 300), 64)


def random_masks(draw: Draw, count: int, size: tuple[int, int]) -> Tensor:
    """Boxes that are solid, noisy or nearly empty, in one of several dtypes."""
    height, width = size
    x1, y1, x2, y2 = draw.boxes(count, height, width).T[..., None, None]
    x, y = torch.arange(width), torch.arange(height)[:, None]
    density = torch.tensor([1, 1, 0.95, 0.5, 0.05])[draw.indices(5, count, 1, 1)]
    masks = (x1 <= x) & (x < x2) & (y1 <= y) & (y < y2) & (draw.uniform(0, 1, count, height, width) < density)
    dtype = draw.choice(torch.bool, torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64)
    return masks if dtype == torch.bool else masks.to(dtype) << (8 * dtype.itemsize - 2)


def tangled_masks(height: int, width: int) -> Tensor:
    """Shapes whose parts join late or never."""
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    comb, checks = (x % 2 == 0) | (y == height - 1), (x + y) % 2 == 0
    snake = (x % 2 == 0) | (y == torch.where(x % 4 == 1, height - 1, 0))
    rings = torch.maximum((x - width // 2).abs(), (y - height // 2).abs()) % 2 == 0
    sides = (x == 0) | (x == width - 1)  # adjacent in memory
    return torch.stack([comb, checks, snake, rings, sides, (x + y) % 3 == 0])


def bad_mask_inputs(name: str) -> tuple[BadInput, ...]:
    message = rf"{name} must have shape \[N, H, W\]"
    return (
        BadInput(f"one bare mask as {name}", lambda a: {name: a[name][0]}, message),
        BadInput(f"{name} with channels", lambda a: {name: a[name][:, None]}, message),
    )


def plain_mask_nms(masks, scores, iou_threshold, idxs=None, mode="iou") -> Tensor:
    overlaps = definition_of("mask_iou")(masks, masks, mode)
    return greedy(lambda i: overlaps[i], scores, iou_threshold, idxs, None)


def plain_components(masks: Tensor, connectivity: int = 8) -> tuple[Tensor, Tensor]:
    """A flood from each pixel, by rows, that no earlier flood has reached."""
    steps = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if connectivity == 8 or not (dy and dx)]
    labels, areas = torch.zeros(2, *masks.shape, dtype=torch.int32)
    for index, mask in enumerate(masks):
        pixels = [tuple(pixel) for pixel in mask.bool().nonzero().tolist()]
        label_of, area_of = dict.fromkeys(pixels, 0), [0]
        for first in pixels:
            if label_of[first]:
                continue
            label_of[first], reached = len(area_of), [first]
            for y, x in reached:
                for dy, dx in steps:
                    if label_of.get((y + dy, x + dx)) == 0:
                        label_of[y + dy, x + dx] = len(area_of)
                        reached.append((y + dy, x + dx))
            area_of.append(len(reached))
        labels[index][mask.bool()] = torch.tensor(list(label_of.values()), dtype=torch.int32)
        areas[index] = torch.tensor(area_of)[labels[index]]
    return labels, areas
