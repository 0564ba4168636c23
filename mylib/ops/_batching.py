"""Building blocks for the operators' `torch.vmap` rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


def batch_first(tensor: Tensor, dim: int | None, batch_size: int) -> Tensor:
    """`tensor` with the mapped dimension in front, expanded if it has none."""
    return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def map_by_loop(op: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    """A vmap rule that calls `op` once for each entry, for arguments that cannot be folded into its own batch."""

    def entry(arg: Any, dim: Any, index: int) -> Any:
        if isinstance(dim, int):
            # An empty batch still needs one call, to learn the shape of the result.
            return arg.select(dim, index) if info.batch_size else arg.sum(dim, dtype=arg.dtype)
        if any(leaf is not None for leaf in tree_leaves(dim)):
            return [entry(item, item_dim, index) for item, item_dim in zip(arg, dim, strict=True)]
        return arg

    def stack(*column: Tensor | None) -> Tensor | None:
        tensors = [tensor for tensor in column if tensor is not None]
        return torch.stack(tensors)[: info.batch_size] if tensors else None

    results = [op(*entry(args, in_dims, index)) for index in range(max(info.batch_size, 1))]
    stacked = tree_map(stack, *results)
    return stacked, tree_map(lambda result: None if result is None else 0, stacked)
