"""Random sizes, dtypes and layouts, and the call that is made of them."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Call, with_grads

MOST_WORK = 3e6  # in values read, so that a reference takes milliseconds


@dataclass(frozen=True)
class Trial:
    description: str
    ours: Call
    reference: Call


class TooLargeError(Exception):
    """The sizes drawn so far would take too long."""


class Dice(random.Random):
    def size(self, most: int, least: int = 1) -> int:
        """Each order of magnitude is as likely as the next."""
        return int(math.exp(self.uniform(math.log(least), math.log(most + 1))))

    def dtype(self) -> torch.dtype:
        return self.choice([torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16])

    def image(self, *shape: int) -> Tensor:
        layout = self.choice([torch.contiguous_format, torch.contiguous_format, torch.channels_last])
        return torch.randn(shape).to(self.dtype(), memory_format=layout)

    def trial(self, text: str, ours: Callable[..., Tensor], reference: Callable[..., Tensor], *data: Tensor) -> Trial:
        """Both functions take `data`. One trial in three includes its gradients."""
        calls: list[Callable[..., Any]] = [ours, reference]
        if data[0].is_floating_point() and self.random() < 1 / 3:
            calls, text = [with_grads(call, *data) for call in calls], f"{text}, with gradients"
        return Trial(f"{describe(data[0])}, {text}", partial(calls[0], *data), partial(calls[1], *data))


def afford(*amounts: float) -> None:
    if max(amounts) > MOST_WORK:
        raise TooLargeError


def describe(tensor: Tensor) -> str:
    return (
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{'' if tensor.is_contiguous() else ' permuted'}"
    )


def in_full_precision(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a reference that has no kernel for half precision, or a slow one."""

    def widening(*tensors: Tensor) -> Tensor:
        if tensors[0].element_size() > 2:
            return function(*tensors)
        return function(*(tensor.float() for tensor in tensors)).to(tensors[0].dtype)

    return widening


Draws = dict[str, Callable[[Dice], Trial]]
