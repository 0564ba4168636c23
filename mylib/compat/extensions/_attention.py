"""The extension of Deformable DETR, which Grounding DINO and many other repositories have copied."""

import torch
from torch import Tensor

from mylib import ops

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, level_start_index: Tensor, locations: Tensor, weights: Tensor, im2col_step: int
) -> Tensor:
    pixels = _pixels_in_order(value, shapes, level_start_index)
    with torch.no_grad():
        return ops.ms_deform_attn(value if pixels is None else value[:, pixels], shapes, locations, weights)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_start_index: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    """The gradients of the value, the locations and the weights."""
    pixels = _pixels_in_order(value, shapes, level_start_index)
    with torch.no_grad():
        of_value, of_locations, of_weights = torch.ops.mylib._ms_deform_attn_backward(
            grad_output, value if pixels is None else value[:, pixels], shapes, locations, weights
        )
        # The original counts a sample exactly one pixel before the map as outside it, with no slope.
        sizes = shapes.flip(1).unsqueeze(1).to(locations.device)
        of_locations.masked_fill_(locations * sizes == -0.5, 0)
        if pixels is not None:
            of_value = torch.zeros_like(value).index_add_(1, pixels, of_value)
    return [of_value, of_locations, of_weights]


def _pixels_in_order(value: Tensor, shapes: Tensor, level_start_index: Tensor) -> Tensor | None:
    """Where the levels' pixels are in `value`, or None if they fill it one after the other, as mylib expects."""
    counts, starts = shapes.prod(1).tolist(), level_start_index.tolist()
    if len(starts) != len(counts) or not all(0 <= s <= value.shape[1] - n for s, n in zip(starts, counts, strict=True)):
        raise ValueError(
            f"ms_deform_attn: levels of shapes {shapes.tolist()} at level_start_index {starts} do not fit "
            f"the {value.shape[1]} pixels of value"
        )
    if [*starts, value.shape[1]] == [sum(counts[:level]) for level in range(len(counts) + 1)]:
        return None
    return torch.cat([torch.arange(s, s + n, device=value.device) for s, n in zip(starts, counts, strict=True)])
