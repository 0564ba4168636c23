"""Sliding windows, scored with roi_align and thinned with nms. The photo is taken a tile at a time, to bound memory."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from examples.similar.reading import SMALLEST_SIDE, Box, InputError

ORIENTATIONS, BINS = 16, 7
WINDOW_SCALES = [1.12**step for step in range(-3, 5)]
STEPS_PER_SIDE = 14  # a window moves by half a bin
WORKING_SIDE = 64  # a photo is shrunk until the marked object is about this large
TILE_SIDE = 512
WINDOWS_PER_CALL = 4096
MOST_OVERLAP = 0.2


@dataclass
class Search:
    boxes: Tensor
    scores: Tensor
    windows: int
    operator_seconds: float


def shrinkage(width: float, height: float) -> float:
    """How many times smaller an object of this size is worked on."""
    return max(1, min(math.sqrt(width * height) / WORKING_SIDE, min(width, height) / SMALLEST_SIDE))


def blur(maps: Tensor, sigma: float) -> Tensor:
    radius, channels = math.ceil(2.5 * sigma), maps.shape[1]
    taps = torch.arange(-radius, radius + 1).div(sigma).square().mul(-0.5).softmax(0).expand(channels, 1, 1, -1)
    padded = functional.pad(maps, [radius] * 4, mode="replicate")
    return torch.conv2d(torch.conv2d(padded, taps, groups=channels), taps.mT, groups=channels)


def oriented_gradients(photo: Image.Image, bin_side: float) -> Tensor:
    """[1, 16, H, W]: the strength of the edges that face each direction."""
    grey = blur(torch.from_numpy(np.array(photo)).float()[None, None], bin_side / 6)
    down, right = torch.gradient(grey, dim=(2, 3))
    directions = torch.arange(ORIENTATIONS).view(1, -1, 1, 1) * (2 * math.pi / ORIENTATIONS)
    facing = (torch.atan2(down, right) - directions).cos_().clamp_(min=0).pow_(8)
    return blur(facing.mul_(torch.hypot(down, right)), bin_side / 4)


def window_starts(side: float, extent: int) -> Tensor:
    """Along one axis. Windows may overhang the photo by one bin."""
    step, margin = max(side / STEPS_PER_SIDE, 1), side / BINS
    return step * torch.arange(max(0, int((extent - side + 2 * margin) / step) + 1)) - margin


def windows_by_tile(marked: Tensor, width: int, height: int) -> Iterator[Tensor]:
    """For each tile, the boxes shaped like the marked one whose top left corner lies in it."""
    sizes = [(marked[2:] - marked[:2]) * scale for scale in WINDOW_SCALES]
    for tile in itertools.product(range(math.ceil(width / TILE_SIDE)), range(math.ceil(height / TILE_SIDE))):
        windows = []
        for size in sizes:
            starts = map(window_starts, size.tolist(), (width, height))
            own = [axis[axis.clamp(min=0) // TILE_SIDE == index] for axis, index in zip(starts, tile, strict=True)]
            corners = torch.cartesian_prod(*own)
            windows.append(torch.cat([corners, corners + size], 1))
        if any(map(len, windows)):
            yield torch.cat(windows)


def clock_after_waiting_for(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def search(
    ops: ModuleType, photo: Image.Image, box: Box, threshold: float, layout: torch.memory_format, device: torch.device
) -> Search:
    """`ops` is `mylib.ops` or `torchvision.ops`: the calls are the same. `layout` suits its roi_align.

    Windows are pooled, scored and thinned on `device`. The result is on the CPU.
    """
    width, height = box[2] - box[0], box[3] - box[1]
    shrink = shrinkage(width, height)
    small = photo.resize((round(photo.width / shrink), round(photo.height / shrink)), Image.Resampling.BOX).convert("L")
    to_photo = torch.tensor([photo.width / small.width, photo.height / small.height] * 2)
    marked, bin_side = torch.tensor(box) / to_photo, math.sqrt(width * height) / shrink / BINS
    seconds = 0.0

    def timed(operator: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        nonlocal seconds
        start = clock_after_waiting_for(device)
        result = operator(*args, **kwargs)
        seconds += clock_after_waiting_for(device) - start
        return result

    def describe(windows: Tensor) -> Iterator[Tensor]:
        """In batches, from the features of just the part of the photo that the windows see."""
        reach = 2 * bin_side + 4  # past both blurs, the gradient and the interpolation
        origin = (windows[:, :2].amin(0) - reach).floor().clamp(min=0)
        end = (windows[:, 2:].amax(0) + reach).ceil().minimum(torch.tensor(small.size))
        left, top, right, bottom = torch.cat([origin, end]).tolist()
        features = oriented_gradients(small.crop((left, top, right, bottom)), bin_side)
        features = features.to(device).contiguous(memory_format=layout)
        for batch in (windows - origin.repeat(2)).to(device).split(WINDOWS_PER_CALL):
            pooled = timed(ops.roi_align, features, [batch], BINS, sampling_ratio=2, aligned=True).flatten(1)
            yield pooled.sub_(pooled.mean(1, keepdim=True))

    def best_of(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        kept = timed(ops.nms, boxes, scores, MOST_OVERLAP)
        return boxes[kept], scores[kept]

    template = next(describe(marked[None]))[0]
    if template.norm() < 1e-3:
        raise InputError("the marked box is blank: it has no edges to look for")
    template /= template.norm()
    found, tried = [(marked[None].to(device), torch.ones(1, device=device))], 0
    for windows in windows_by_tile(marked, *small.size):
        correlation = torch.cat([batch @ template / batch.norm(dim=1).clamp(min=1e-3) for batch in describe(windows)])
        alike = correlation > threshold
        found.append(best_of(windows.to(device)[alike], correlation[alike]))
        tried += len(windows)
    boxes, scores = best_of(*map(torch.cat, zip(*found, strict=True)))
    return Search(boxes.cpu() * to_photo, scores.cpu(), tried, seconds)
