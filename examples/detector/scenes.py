"""Random pictures of discs, squares and triangles, with their boxes and masks."""

from typing import NamedTuple

import torch
from torch import Tensor

from mylib import ops

SIDE = 64
CLASSES = ("disc", "square", "triangle")
MOST_OBJECTS = 3


class Batch(NamedTuple):
    """Every picture has MOST_OBJECTS rows, so that shapes never change. `valid` says which rows are objects."""

    images: Tensor  # [B, 3, SIDE, SIDE]
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G]
    valid: Tensor  # [B, G]
    masks: Tensor  # [B, G, SIDE, SIDE]

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device) for tensor in self))


def draw_batch(count: int, generator: torch.Generator) -> Batch:
    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(count, *shape, generator=generator)

    labels = torch.randint(len(CLASSES), (count, MOST_OBJECTS), generator=generator)
    radii, places = uniform(7, 13, MOST_OBJECTS, 1, 1), torch.arange(SIDE) + 0.5
    x = (places - uniform(12, SIDE - 12, MOST_OBJECTS, 1, 1)) / radii
    y = (places[:, None] - uniform(12, SIDE - 12, MOST_OBJECTS, 1, 1)) / radii
    shapes = torch.stack([x**2 + y**2 < 1, torch.maximum(x.abs(), y.abs()) < 1, (2 * x.abs() - 1 < y) & (y < 1)])
    masks = shapes.take_along_dim(labels[None, :, :, None, None], 0)[0]

    # An object that touches an earlier one is left out, so pictures hold one to three.
    touches_an_earlier = torch.stack([ops.mask_iou(each, each) > 0 for each in masks]).tril(-1).any(2)
    valid = ~touches_an_earlier
    masks &= valid[:, :, None, None]
    colours = torch.einsum("bghw,bgc->bchw", masks.float(), uniform(0.2, 0.7, MOST_OBJECTS, 3))
    last_pixels = ops.masks_to_boxes(masks.flatten(0, 1)).view(count, MOST_OBJECTS, 4)
    boxes = last_pixels + torch.tensor([0, 0, 1, 1])
    return Batch(colours + uniform(0, 0.3, 3, SIDE, SIDE), boxes, labels, valid, masks)
