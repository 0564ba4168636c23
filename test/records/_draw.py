"""The seeded source from which a record builds its samples."""

import itertools
import random
from typing import Literal, TypeVar

import torch
from torch import Tensor

Size = Literal["tiny", "small", "large", "lopsided"]
T = TypeVar("T")


class Draw:
    """Random sizes, options and tensors. Floating tensors are float64 on the CPU; the suite converts them.

    `size` says what the sample is for:
      tiny      gradcheck and whole Jacobians: at most about 200 differentiable elements.
      small     the reference and the fuzzer: odd shapes, whole and partial vectors (up to about 40 channels).
      large     threads and instruction sets: work for eight threads, a few milliseconds in the kernel. The reference
                never sees these.
      lopsided  small, but with a size or two stretched, a hundredfold in all: past the limits of tiles and buffers.

    `count` is the size that varies from call to call in real use: the boxes, or else the batch or the queries. The
    suite sets it, to 0 for empty input and to two values for dynamic shapes. So a sample must be valid for every count,
    use it only as a dimension of tensors, and not let it change how many options are drawn.

    `emptied` makes one of the extents 0, counted in the order in which they are drawn. The sample may then be invalid.
    """

    def __init__(self, seed: int, size: Size = "small", count: int | None = None, emptied: int | None = None):
        self.size = size
        self._options = random.Random(seed)  # apart from the tensors' stream, so that `count` changes no option
        self._values = torch.Generator().manual_seed(seed)
        self._stretch_left = 100.0
        self._emptied, self._extents = emptied, itertools.count()
        self._usual_count = self._any_extent(3, 9, 64)
        self._count = count

    @property
    def count(self) -> int:
        return self._usual_count if self._count is None else self._count

    def count_up_to(self, tiny: int, small: int, large: int) -> int:
        """`count`, for an operator that wants other bounds than 3, 9 and 64 when the suite does not set it."""
        usual = self.extent(tiny, small, large)
        return usual if self._count is None else self._count

    def extent(self, tiny: int, small: int, large: int) -> int:
        """A size from 1 to the bound for this kind of sample; a large one is at least half its bound."""
        extent = self._any_extent(tiny, small, large)
        return 0 if next(self._extents) == self._emptied else extent

    def _any_extent(self, tiny: int, small: int, large: int) -> int:
        if self.size == "large":
            return self.integer((large + 1) // 2, large)
        if self.size == "lopsided" and self.integer(0, 3) == 0:
            stretch = self._stretch_left ** self.real(0.4, 1)
            self._stretch_left /= stretch
            return int(small * stretch)
        return self.integer(1, tiny if self.size == "tiny" else small)

    def integer(self, low: int, high: int) -> int:
        """Both ends included."""
        return self._options.randint(low, high)

    def real(self, low: float, high: float) -> float:
        return self._options.uniform(low, high)

    def choice(self, *options: T) -> T:
        return self._options.choice(options)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._values, dtype=torch.float64)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._values, dtype=torch.float64)

    def indices(self, bound: int, *shape: int) -> Tensor:
        """int64 values from 0 to `bound` - 1."""
        return torch.randint(bound, shape, generator=self._values)

    def boxes(self, count: int, height: float, width: float) -> Tensor:
        """[count, 4] well-ordered xyxy boxes on an image; some overhang its edges."""
        corners = self.uniform(-0.15, 1.15, count, 2, 2) * torch.tensor([width, height])
        return corners.sort(1).values.flatten(1)
