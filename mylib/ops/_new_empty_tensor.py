"""An empty tensor that stays in the autograd graph."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

__all__ = ["new_empty_tensor"]


def new_empty_tensor(input: Tensor, shape: list[int]) -> Tensor:
    """A tensor with no elements that is connected to `input` in the autograd graph.

    A branch that has no boxes can return it, and everything before the branch still gets a gradient, of zeros.

    Args:
        input: Gives the result its dtype and device.
        shape: The result's shape. At least one size must be 0.
    """
    return torch.ops.mylib.new_empty_tensor(input, shape)


def _vmap(op: Any, info: Any, in_dims: tuple[Any, ...], input: Tensor, shape: list[int]) -> tuple[Tensor, int]:
    return op(input, [info.batch_size, *shape]), 0


for _op in (torch.ops.mylib.new_empty_tensor.default, torch.ops.mylib._new_empty_tensor_backward.default):
    torch.library.register_vmap(_op, partial(_vmap, _op))
