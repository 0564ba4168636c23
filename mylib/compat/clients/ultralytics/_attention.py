"""RT-DETR's deformable attention."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from mylib.compat.clients import Arguments, Original, Sample, replaces
from mylib.compat.clients._sampling import attend

_FUNCTION = "multi_scale_deformable_attn_pytorch"


def _two_levels(sample: Sample, owner: Any) -> Iterator[Arguments]:
    value, shapes = sample.randn(2, 16, 2, 3), [[3, 4], [2, 2]]
    locations, weights = 1.4 * sample.rand(2, 5, 2, 6, 2) - 0.2, sample.rand(2, 5, 2, 6)
    try:
        getattr(owner, _FUNCTION)(value, shapes, locations, weights)
    except ValueError:  # this release has a dimension for the levels
        locations, weights = locations.unflatten(3, (2, 3)), weights.unflatten(3, (2, 3))
    yield {
        "value": value.requires_grad_(),
        "value_spatial_shapes": shapes,
        "sampling_locations": locations.requires_grad_(),
        "attention_weights": weights.requires_grad_(),
    }


@replaces("ultralytics.nn.modules.utils", _FUNCTION, _two_levels, name="deformable attention")
def _attend(
    original: Original, value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    if sampling_locations.dim() == 5:
        by_level = len(value_spatial_shapes), -1
        sampling_locations = sampling_locations.unflatten(3, by_level)
        attention_weights = attention_weights.unflatten(3, by_level)
    return attend(value, value_spatial_shapes, sampling_locations, attention_weights)
