"""Deformable attention. rfdetr hands over its values as [B, heads, depth, pixels], and its points' weights flat."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib.compat.clients import Arguments, Original, Sample, is_named, replaces, require
from mylib.compat.clients._sampling import attend

_LEVELS = [(3, 4), (2, 2)]
_SAMPLER = "rfdetr.utilities.tensors._bilinear_grid_sample"


def _two_levels(sample: Sample, owner: Any) -> Iterator[Arguments]:
    """For export, the levels and their points share a dimension."""
    for points, sizes in (((2, 3), None), ((6,), _LEVELS)):
        yield {
            "value": sample.randn(2, 2, 3, 16).requires_grad_(),
            "value_spatial_shapes": torch.tensor(_LEVELS),
            "sampling_locations": (1.4 * sample.rand(2, 5, 2, *points, 2) - 0.2).requires_grad_(),
            "attention_weights": sample.rand(2, 5, 2, 6).requires_grad_(),
            "value_spatial_shapes_hw": sizes,
        }


@replaces(
    "rfdetr.models.ops.functions.ms_deform_attn_func",
    "ms_deform_attn_core_pytorch",
    _two_levels,
    name="deformable attention",
    bypasses=[_SAMPLER],
)
def _attend(
    original: Original,
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: Any = None,
    grid_sample: Any = None,
) -> Tensor:
    require(grid_sample is None or is_named(grid_sample, _SAMPLER), "for another sampler than the default")
    shapes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    if sampling_locations.dim() == 5:
        sampling_locations = sampling_locations.unflatten(3, (len(shapes), -1))
    require(attention_weights.shape[:3] == sampling_locations.shape[:3], "for weights that do not fit the locations")
    weights = attention_weights.reshape(sampling_locations.shape[:-1])
    return attend(value.permute(0, 3, 1, 2), shapes, sampling_locations, weights)
