"""Which pixels of a map a resized pixel reads, where that depends on how its position rounds.

A position on a pixel's centre may round to either side, and so read either neighbour with a weight of about 0. torch's
own kernels differ in this from one instruction set to another. It shows only if that neighbour is NaN or huge.
"""

import torch
from torch import Tensor

from records._compare import LARGEST_ORDINARY

POSITION_ROUNDING = 2**-22  # of the map's side, in float32


def resize_reads(source: int, size: int) -> Tensor:
    """[2, size, source]: 1 for the pixels that may be read, and for those that must be."""
    if source == size:
        return torch.eye(size).expand(2, -1, -1)
    positions = (torch.arange(size, dtype=torch.float64)[:, None] + 0.5) * source / size - 0.5
    pixels, slack = torch.arange(source), source * POSITION_ROUNDING
    lows = [(positions + shift).clamp(0, source - 1).floor() for shift in (-slack, slack)]
    before, after = ((pixels == low) | (pixels == low + 1) for low in lows)
    return torch.stack([before | after, before & after]).float()


def route_reads(axis: int, source: int, size, via, crop) -> Tensor:
    reads = resize_reads(source, source if via is None else via[axis])
    if crop is not None:
        reads = reads.narrow(1, crop[axis], crop[axis + 2])
    return resize_reads(reads.shape[1], size[axis]) @ reads


def reach_in_doubt(maps: Tensor, size, via, crop) -> Tensor:
    """bool [N, H, W]: the pixels that a NaN, infinite or huge one of `maps` reaches on one rounding only."""
    doubt = torch.zeros(len(maps), *size, dtype=torch.bool)
    for wild in (maps.isnan(), maps.abs() > LARGEST_ORDINARY):
        if wild.any():
            rows, columns = (route_reads(axis, maps.shape[1 + axis], size, via, crop)[:, None] for axis in (0, 1))
            may, must = rows @ wild.float() @ columns.mT
            doubt |= may > must
    return doubt
