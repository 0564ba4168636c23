"""Bilinear samples of maps at given points."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from mylib.ops._definition import compute_dtype, definition

__all__ = ["point_sample"]


def point_sample(input: Tensor, points: Tensor) -> Tensor:
    """Bilinear samples of maps at points, as in PointRend and Mask2Former's loss.

    It is `grid_sample` at `2 * points - 1`, without `align_corners`.

    Args:
        input: `[N, C, H, W]`.
        points: `[N, P, 2]` as `(x, y)`. A map spans 0 to 1, and around it are zeros.

    Returns:
        `[N, C, P]` in the dtype of `input`, with gradients for both arguments.
    """
    return torch.ops.mylib.point_sample(input, points)


def _neighbours(coordinate: Tensor, side: int) -> list[tuple[Tensor, Tensor]]:
    """The two pixels around each coordinate, counted in a map with a border of zeros, and their weights."""
    position = torch.where(coordinate.abs() > 2, 2, coordinate) * side - 0.5
    low = position.detach().floor()
    first, share = torch.where(low.isnan(), -2, low).long() + 1, position - low
    return [(first.clamp(0, side + 1), 1 - share), ((first + 1).clamp(0, side + 1), share)]


@definition("point_sample")
def _point_sample(input: Tensor, points: Tensor) -> Tensor:
    # Not grid_sample, which has no second or forward-mode derivative.
    dtype = compute_dtype(input, points)
    _, channels, height, width = input.shape
    pixels, (x, y) = pad(input.to(dtype), (1, 1, 1, 1)).flatten(2), points.to(dtype)[:, None].unbind(3)
    a, b, c, d = (
        pixels.gather(2, (row * (width + 2) + column).expand(-1, channels, -1)) * (row_share * column_share)
        for row, row_share in _neighbours(y, height)
        for column, column_share in _neighbours(x, width)
    )
    return (a + b + c + d).to(input.dtype)
