"""The type of an argument that holds sizes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    Sizes: TypeAlias = Sequence[int]
else:
    Sizes = list[int]  # what TorchScript understands; it takes a tuple too
