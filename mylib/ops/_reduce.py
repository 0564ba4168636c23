"""reduce_min and reduce_max."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Optional, TypeVar

import torch
from torch import Tensor, nn

from mylib._torch import BroadcastingList1
from mylib.ops._batching import batch_first, map_by_loop

__all__ = ["ReduceMax", "ReduceMin", "reduce_max", "reduce_min"]

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_Result = TypeVar("_Result")


def _accept_numpy_names(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Accepts `axis` and `keepdims` as torch does: without showing them in the signature, and not in TorchScript."""

    @functools.wraps(function)
    def renaming(*args: Any, **keywords: Any) -> _Result:
        if not keywords:
            return function(*args)
        for alias, name in _NUMPY_NAMES.items():
            if alias in keywords:
                if name in keywords:
                    raise TypeError(f"{function.__name__}: expected either {name} or its alias {alias}, got both")
                keywords[name] = keywords.pop(alias)
        return function(*args, **keywords)

    return renaming


def _plain(dim: Any) -> Any:
    """The dispatcher takes a numpy integer inside a list, but not alone."""
    return int(dim) if not isinstance(dim, (int, tuple, list)) and isinstance(dim, Integral) else dim


# Only as Optional[BroadcastingList1[int]] does TorchScript take an int, a tuple or a list for `dim`.
# ruff: noqa: UP045
@_accept_numpy_names
def reduce_min(input: Tensor, dim: Optional[BroadcastingList1[int]] = None, keepdim: bool = False) -> Tensor:
    """The smallest value over `dim`. Arguments, NaN and gradients are as in `reduce_max`."""
    if not torch.jit.is_scripting():
        dim = _plain(dim)
    return torch.ops.mylib.reduce_min(input, dim, keepdim)


@_accept_numpy_names
def reduce_max(input: Tensor, dim: Optional[BroadcastingList1[int]] = None, keepdim: bool = False) -> Tensor:
    """The largest value over `dim`, or NaN if there is one among the values.

    The gradient is split evenly among the entries that tie for the result, and is 0 elsewhere.

    Args:
        input: A floating, integer or bool tensor of any rank and strides.
        dim: The dimension or dimensions to reduce, or None for all. Also accepted as `axis`.
        keepdim: Whether reduced dimensions stay, with size 1. Also accepted as `keepdims`.

    Returns:
        A contiguous tensor of the input's dtype.
    """
    if not torch.jit.is_scripting():
        dim = _plain(dim)
    return torch.ops.mylib.reduce_max(input, dim, keepdim)


class _Reduce(nn.Module):
    @_accept_numpy_names
    def __init__(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> None:
        super().__init__()
        self.dim = list(dim) if isinstance(dim, Sequence) else _plain(dim)
        self.keepdim = keepdim

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}"


class ReduceMin(_Reduce):
    """`reduce_min` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return reduce_min(input, self.dim, self.keepdim)


class ReduceMax(_Reduce):
    """`reduce_max` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return reduce_max(input, self.dim, self.keepdim)


def _dims_behind_batch(dim: list[int] | None, rank: int) -> list[int] | None:
    """`dim` once a batch dimension stands in front. None for a scalar or a bad `dim`: the operator judges those."""
    named = range(rank) if dim is None else dim
    return [d % rank + 1 for d in named] if named and all(-rank <= d < rank for d in named) else None


def _reduce_vmap(
    op: Callable[..., Tensor],
    info: Any,
    in_dims: tuple[Any, ...],
    input: Tensor,
    dim: list[int] | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, int]:
    dims = _dims_behind_batch(dim, input.dim() - 1)
    if dims is None:
        return map_by_loop(lambda entry: op(entry, dim, keepdim), info, in_dims[:1], input)
    return op(input.movedim(in_dims[0], 0), dims, keepdim), 0


def _reduce_backward_vmap(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    op = torch.ops.mylib._reduce_backward
    *tensors, dim, keepdim, largest = args
    grad, input, result = (batch_first(tensor, in_dims[i], info.batch_size) for i, tensor in enumerate(tensors))
    dims = _dims_behind_batch(dim, input.dim() - 1)
    if dims is None:
        return map_by_loop(op, info, in_dims, *args)
    return op(grad, input, result, dims, keepdim, largest), 0


torch.library.register_vmap("mylib::reduce_min", functools.partial(_reduce_vmap, torch.ops.mylib.reduce_min))
torch.library.register_vmap("mylib::reduce_max", functools.partial(_reduce_vmap, torch.ops.mylib.reduce_max))
torch.library.register_vmap("mylib::_reduce_backward", _reduce_backward_vmap)
