"""From an object's box to its mask: the largest patch that differs from the surroundings, with its holes filled."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageFilter
from skimage.filters import threshold_otsu
from torch import Tensor
from torch.nn import functional

from examples.similar.searching import shrinkage
from mylib import ops

MARGIN = 0.2  # how far around a box the object may reach, as a share of the box's side
FITTING_ROUNDS, OUTLIER_MISFIT = 3, 3  # the second in medians
SHARE_OF_OTSU = 0.85  # Otsu's threshold itself cuts off an object's shaded parts


@dataclass
class Outline:
    left: int
    top: int
    width: int
    height: int
    coarse: Tensor
    """The mask of that part of the photo, at the size at which it was worked on."""

    def mask(self, zoom: int = 1) -> Tensor:
        return ops.resize_masks(self.coarse[None].float(), [self.height * zoom, self.width * zoom], threshold=0.5)[0]


def rim_of(image: Tensor) -> Tensor:
    return torch.cat([image[0], image[-1], image[:, 0], image[:, -1]])


def surroundings(colours: Tensor) -> Tensor:
    """What lies behind the object: an even slope of colour, fitted to the part of the rim that no neighbour covers."""
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, side) for side in colours.shape[:2]), indexing="ij")
    places = torch.stack([torch.ones_like(x), x, y], 2)
    rim, rim_places = rim_of(colours), rim_of(places)
    slope = functional.pad(rim.median(0).values[None], [0, 0, 0, 2])
    for _ in range(FITTING_ROUNDS):
        misfit = (rim - rim_places @ slope).norm(dim=1)
        usual = misfit <= OUTLIER_MISFIT * misfit.median()
        slope = torch.linalg.lstsq(rim_places[usual], rim[usual]).solution
    return places @ slope


def largest_piece(mask: Tensor) -> Tensor:
    labels, areas = ops.connected_components(mask[None], connectivity=4)
    return mask & (labels[0] == labels.flatten()[areas.argmax()])


def without_cracks(mask: Tensor) -> Tensor:
    """Grown by a pixel and shrunk again, so that a thin gap in the object's edge does not open its inside."""
    grown = functional.max_pool2d(mask[None].float(), 3, 1, 1)
    return functional.max_pool2d(1 - grown, 3, 1, 1)[0] == 0


def without_holes(mask: Tensor) -> Tensor:
    """In a frame of background, all that lies outside the mask is the first component."""
    labels, _ = ops.connected_components(functional.pad(~mask, [1] * 4, value=True)[None])
    return labels[0, 1:-1, 1:-1] != 1


def outline(photo: Image.Image, box: list[float]) -> Outline:
    x1, y1, x2, y2 = box
    across, down = MARGIN * (x2 - x1), MARGIN * (y2 - y1)
    left, top = max(0, math.floor(x1 - across)), max(0, math.floor(y1 - down))
    right, bottom = min(photo.width, math.ceil(x2 + across)), min(photo.height, math.ceil(y2 + down))
    shrink = shrinkage(x2 - x1, y2 - y1)
    size = math.ceil((right - left) / shrink), math.ceil((bottom - top) / shrink)
    part = photo.resize(size, Image.Resampling.BOX, (left, top, right, bottom)).filter(ImageFilter.MedianFilter(3))
    colours = torch.from_numpy(np.array(part)).float()
    contrast = (colours - surroundings(colours)).norm(dim=2)
    stands_out = contrast > SHARE_OF_OTSU * float(threshold_otsu(contrast.numpy()))
    return Outline(left, top, right - left, bottom - top, without_holes(without_cracks(largest_piece(stands_out))))
