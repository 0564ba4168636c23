"""The extension of Deformable DETR, which Grounding DINO and many other repositories have copied."""

import contextlib

import torch
from torch import Tensor

from mylib import ops
from mylib._torch import assert_async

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
        sizes = shapes.flip(1).unsqueeze(1).to(locations.device, non_blocking=locations.is_cuda)
        of_locations.masked_fill_(locations * sizes == -0.5, 0)
        if pixels is not None:
            of_value = torch.zeros_like(value).index_add_(1, pixels, of_value)
    return [of_value, of_locations, of_weights]


def _pixels_in_order(value: Tensor, shapes: Tensor, level_start_index: Tensor) -> Tensor | None:
    """Where the levels' pixels are in `value`, or None if they fill it one after the other, as mylib expects.

    Models always store them so. A GPU checks that without a wait, and stops at a device-side assertion if it is not so.
    """
    if shapes.dim() == 2 and level_start_index.shape == shapes.shape[:1]:
        sizes = shapes.prod(1)
        ends = sizes.cumsum(0)
        in_order = (level_start_index.to(sizes.device, non_blocking=sizes.is_cuda) + sizes == ends).all()
        with contextlib.suppress(RuntimeError):  # which only a CPU raises, and there a read costs nothing
            assert_async(in_order & (ends[-1:] == value.shape[1]).all(), "ms_deform_attn: levels must be in order")
            return None
    counts, starts = shapes.prod(1).tolist(), level_start_index.tolist()
    if len(starts) != len(counts) or not all(0 <= s <= value.shape[1] - n for s, n in zip(starts, counts, strict=True)):
        raise ValueError(
            f"ms_deform_attn: levels of shapes {shapes.tolist()} at level_start_index {starts} do not fit "
            f"the {value.shape[1]} pixels of value"
        )
    return torch.cat([torch.arange(s, s + n, device=value.device) for s, n in zip(starts, counts, strict=True)])
