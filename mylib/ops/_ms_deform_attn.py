"""Multi-scale deformable attention."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from mylib._torch import FakeTensor
from mylib.ops._batching import map_by_folding, register_vmap
from mylib.ops._definition import compute_dtype, definition
from mylib.ops._jit_trace import size_table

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
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a plain test)
        if torch.jit.is_tracing() and not isinstance(shapes, Tensor):
            return size_table(shapes)
    # Shapes on the CPU reach a GPU kernel with no copy to wait for, but tracing wants all arguments on one device.
    table = shapes if isinstance(shapes, Tensor) else torch.tensor([list(shape) for shape in shapes], device="cpu")
    if not torch.jit.is_scripting():  # noqa: SIM102  (TorchScript skips only a plain test)
        if table.is_cpu and (torch.compiler.is_compiling() or isinstance(value, FakeTensor)):
            table = table.to(value.device)
    return table


@definition("ms_deform_attn", vmap=map_by_folding(0, 2, 3))
def _ms_deform_attn(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Gathers the four pixels around each sample. The levels' sizes stay in their tensor, so any may be exported."""
    dtype = compute_dtype(value, locations, weights)
    batch, pixels, heads, depth = value.shape
    shapes = shapes.to(value.device, torch.int64)
    height, width = shapes[:, :1], shapes[:, 1:]
    first_pixel = (height * width).cumsum(0) - height * width
    locations, weights = locations.to(dtype), weights.to(dtype)
    x, y = locations[..., 0] * width - 0.5, locations[..., 1] * height - 0.5
    x, y = torch.where(x.isinf(), -2, x), torch.where(y.isinf(), -2, y)
    left, top = x.floor(), y.floor()
    # A row for each image, pixel and head. An added pixel of zeros stands for all those outside.
    table = pad(value.to(dtype), (0, 0, 0, 0, 0, 1)).flatten(0, 2)
    image, head = (torch.arange(count, device=value.device) for count in (batch, heads))
    first_row = image[:, None, None, None, None] * ((pixels + 1) * heads) + head[:, None, None]
    terms = []
    for row, row_share in ((top, 1 - (y - top)), (top + 1, y - top)):
        for column, column_share in ((left, 1 - (x - left)), (left + 1, x - left)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            pixel = torch.where(inside, first_pixel + row.long() * width + column.long(), pixels)
            corners = embedding(first_row + pixel * heads, table)
            terms.append((corners * (weights * row_share * column_share).unsqueeze(5)).sum((3, 4)))
    total = terms[0] + terms[1] + terms[2] + terms[3]
    return total.reshape(batch, locations.shape[1], heads * depth).to(value.dtype)


register_vmap("_ms_deform_attn_backward", map_by_folding(0, 1, 3, 4))
