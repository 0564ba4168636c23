"""Seeded inputs. They avoid values at which rounding could flip a result, such as two equal scores."""

import torch
from torch import Tensor


class Inputs:
    """Tensors are on the CPU. The floating ones are float32."""

    def __init__(self, small: bool) -> None:
        self._small, self._generator = small, torch.Generator().manual_seed(0)

    def size(self, usual: int, small: int) -> int:
        return small if self._small else usual

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._generator)

    def integers(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self._generator)

    def features(self, *shape: int) -> Tensor:
        """Values from -2 to 2 that are exact in 16 bits, so that one oracle serves every dtype."""
        return self.integers(256, *shape) / 64 - 2

    def scores(self, *shape: int) -> Tensor:
        """From 0 to 1, with no two equal."""
        count = torch.Size(shape).numel()
        return ((torch.randperm(count, generator=self._generator) + 0.5) / count).view(shape)

    def boxes(self, side: int, *shape: int) -> Tensor:
        """Boxes inside a square image, as (x1, y1, x2, y2) in odd sixteenths of a pixel."""
        corners = self.uniform(0.05 * side, 0.6 * side, *shape, 2)
        boxes = torch.cat([corners, corners + self.uniform(0.1 * side, 0.35 * side, *shape, 2)], -1)
        return ((8 * boxes).floor() + 0.5) / 8

    def rotated_boxes(self, side: int, *shape: int) -> Tensor:
        centres, sides = self.uniform(0.3 * side, 0.7 * side, *shape, 2), self.uniform(side / 10, side / 3, *shape, 2)
        return torch.cat([centres, sides, self.uniform(-90, 90, *shape, 1)], -1)

    def between_pixels(self, low: int, high: int, *shape: int) -> Tensor:
        """Positions that are never near a whole number, where a bilinear sample's slope jumps."""
        return low + self.integers(high - low, *shape) + self.uniform(0.1, 0.9, *shape)

    def masks(self, count: int, side: int) -> Tensor:
        """Filled ellipses."""
        x1, y1, x2, y2 = self.boxes(side, count)[:, :, None, None].unbind(1)
        places = torch.arange(side)
        return ((2 * places - x1 - x2) / (x2 - x1)) ** 2 + ((2 * places[:, None] - y1 - y2) / (y2 - y1)) ** 2 < 1
