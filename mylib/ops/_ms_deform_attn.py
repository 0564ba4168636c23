"""Multi-scale deformable attention."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_map

from mylib.ops._batching import batch_first, map_by_loop

__all__ = ["ms_deform_attn"]


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | list[tuple[int, int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Multi-scale deformable attention, as in Deformable DETR: weighted sums of bilinear samples of every level.

    Args:
        value: `[B, S, heads, D]`. The pixels of all levels, one level after the other and row by row.
        spatial_shapes: The `(h, w)` of each of the L levels, as a list or an integer tensor. They must add up to S.
        sampling_locations: `[B, Q, heads, L, P, 2]` as `(x, y)`. A level spans 0 to 1, so the position in pixels is
            `location * size - 0.5`. Around it are zeros.
        attention_weights: `[B, Q, heads, L, P]`, used as given: apply any softmax first.

    Returns:
        `[B, Q, heads * D]` in the dtype of `value`, with gradients for the value, the locations and the weights.
    """
    shapes = _shapes_as_tensor(spatial_shapes, value)
    return torch.ops.mylib.ms_deform_attn(value, shapes, sampling_locations, attention_weights)


@torch.fx.wrap
def _shapes_as_tensor(shapes: Tensor | list[tuple[int, int]], value: Tensor) -> Tensor:
    # Shapes on the CPU reach a GPU kernel with no copy to wait for, but tracing wants all arguments on one device.
    table = shapes if isinstance(shapes, Tensor) else torch.tensor([list(shape) for shape in shapes], device="cpu")
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a plain test)
        if table.is_cpu and (torch.compiler.is_compiling() or isinstance(value, FakeTensor)):
            table = table.to(value.device)
    return table


def _vmap(op: Any, shapes_at: int, info: Any, in_dims: tuple[Any, ...], *args: Tensor) -> tuple[Any, Any]:
    """Folds the mapped dimension into the batch, which is the first dimension of every tensor but the shapes."""
    size = info.batch_size
    tensors = [batch_first(arg, in_dims[i], size) for i, arg in enumerate(args) if i != shapes_at]
    batch = tensors[0].shape[1:2]
    if in_dims[shapes_at] is not None or not batch or any(tensor.shape[1:2] != batch for tensor in tensors):
        return map_by_loop(op, info, in_dims, *args)
    folded = [tensor.flatten(0, 1) for tensor in tensors]
    results = op(*folded[:shapes_at], args[shapes_at], *folded[shapes_at:])
    return tree_map(lambda result: result.unflatten(0, (size, *batch)), results), tree_map(lambda _: 0, results)


torch.library.register_vmap("mylib::ms_deform_attn", partial(_vmap, torch.ops.mylib.ms_deform_attn, 1))
torch.library.register_vmap(
    "mylib::_ms_deform_attn_backward", partial(_vmap, torch.ops.mylib._ms_deform_attn_backward, 2)
)
