"""Building blocks for the operators' `torch.vmap` rules."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mylib._torch import tree_leaves, tree_map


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


def map_by_folding(*positions: int) -> Callable[..., tuple[Any, Any]]:
    """A vmap rule for an operator that has its own batch: the first dimension of each result, and of the arguments at
    `positions`. The mapped dimension is folded into that batch; if any other argument is mapped, the rule loops."""

    def rule(op: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
        stacks = {i: batch_first(args[i], in_dims[i], info.batch_size) for i in positions}
        leading = stacks[positions[0]].shape[:2]
        fits = len(leading) == 2 and all(stack.shape[:2] == leading for stack in stacks.values())
        if not fits or _maps_another(in_dims, positions):  # the operator judges shapes that do not fit
            return map_by_loop(op, info, in_dims, *args)
        results = op(*(stacks[i].flatten(0, 1) if i in stacks else arg for i, arg in enumerate(args)))
        return tree_map(lambda result: result.unflatten(0, leading), results), tree_map(lambda _: 0, results)

    return rule


def map_by_broadcasting(op: Callable[..., Any], info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Any, Any]:
    """A vmap rule for an operator whose two tensors come first, and broadcast their leading dimensions."""
    stacks = [batch_first(args[i], in_dims[i], 1) for i in range(2)]
    rank = max(stack.dim() for stack in stacks)
    aligned = [stack.reshape(len(stack), *[1] * (rank - stack.dim()), *stack.shape[1:]) for stack in stacks]
    return op(*aligned, *args[2:]), 0


def _maps_another(in_dims: tuple[Any, ...], positions: Collection[int]) -> bool:
    return any(dim is not None for i, dims in enumerate(in_dims) if i not in positions for dim in tree_leaves(dims))


def register_vmap(name: str, rule: Callable[..., tuple[Any, Any]]) -> None:
    """Makes `rule(operator, info, in_dims, *arguments)` the rule of `mylib::name`."""
    operator = getattr(torch.ops.mylib, name).default
    torch.library.register_vmap(operator, partial(rule, operator))
