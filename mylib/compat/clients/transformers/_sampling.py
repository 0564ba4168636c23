"""Deformable attention and point sampling. Each family of models has its own copy of these functions."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require
from mylib.compat.clients._sampling import attend, grid_sample_dtype

_MODELS = "transformers.models.*.modeling_*"
_ATTENTION, _POINTS = "deformable attention", "point sampling"
_LEVELS = [(4, 5), (2, 3)]
_OFF_THE_MAP = -2.0
_PLAIN_SAMPLING = {"align_corners": False, "mode": "bilinear", "padding_mode": "zeros"}


def _attention(sample: Sample, *points: int) -> Arguments:
    return {
        "value": sample.randn(2, sum(height * width for height, width in _LEVELS), 2, 3).requires_grad_(),
        "value_spatial_shapes": _LEVELS,
        "sampling_locations": (1.4 * sample.rand(2, 3, 2, *points, 2) - 0.2).requires_grad_(),
        "attention_weights": sample.rand(2, 3, 2, *points).requires_grad_(),
    }


def _function_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield _attention(sample, len(_LEVELS), 3) | {"value_spatial_shapes": torch.tensor(_LEVELS)}


@replaces(_MODELS, "multi_scale_deformable_attention", _function_calls, name=_ATTENTION, in_models=True)
def _attend(
    original: Original, value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return attend(value, value_spatial_shapes, sampling_locations, attention_weights)


def _module_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    levels = {"value_spatial_shapes": torch.tensor(_LEVELS), "value_spatial_shapes_list": _LEVELS}
    rest = {"self": owner(), "level_start_index": torch.tensor([0, 20]), "im2col_step": 64}
    yield _attention(sample, len(_LEVELS), 3) | levels | rest


@replaces(_MODELS, "MultiScaleDeformableAttention.forward", _module_calls, name=_ATTENTION, in_models=True)
def _forward(
    original: Original,
    self: Any,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Any,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _uneven_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for counts in ([2, 2], [1, 3]):
        yield _attention(sample, sum(counts)) | {"num_points_list": counts, "method": "default"}


@replaces(_MODELS, "multi_scale_deformable_attention_v2", _uneven_calls, name=_ATTENTION, in_models=True)
def _attend_unevenly(
    original: Original,
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str = "default",
) -> Tensor:
    """In RT-DETRv2 and D-FINE each level has its own number of points. The missing ones get no weight."""
    require(method == "default", f"for method={method!r}")
    require(attention_weights.shape[:3] == sampling_locations.shape[:3], "for weights that do not fit the locations")
    weights = attention_weights.reshape(sampling_locations.shape[:-1])
    most = max(num_points_list)
    if min(num_points_list) == most:
        shape = len(num_points_list), most
        locations, weights = sampling_locations.unflatten(3, shape), weights.unflatten(3, shape)
    else:
        parts = sampling_locations.split(num_points_list, 3)
        locations = torch.stack([pad(part, (0, 0, 0, most - part.shape[3]), value=_OFF_THE_MAP) for part in parts], 3)
        weights = torch.stack([pad(part, (0, most - part.shape[3])) for part in weights.split(num_points_list, 3)], 3)
    return attend(value, value_spatial_shapes, locations, weights)


def _point_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for shape in ((5,), (3, 2)):
        points = (1.4 * sample.rand(2, *shape, 2) - 0.2).requires_grad_()
        maps = sample.randn(2, 3, 4, 5).requires_grad_()
        yield {"input_features": maps, "point_coordinates": points, "align_corners": False}


@replaces(_MODELS, "sample_point", _point_calls, name=_POINTS)
@replaces("transformers.loss.loss_*", "sample_point", _point_calls, name=_POINTS)
def _sample_points(
    original: Original, input_features: Tensor, point_coordinates: Tensor, add_dim: bool, **options: Any
) -> Tensor:
    require(options.items() <= _PLAIN_SAMPLING.items(), "for other options than bilinear sampling with zeros around")
    maps = input_features.to(grid_sample_dtype(input_features, point_coordinates))
    if point_coordinates.dim() == 3:
        return ops.point_sample(maps, point_coordinates)
    samples = ops.point_sample(maps, point_coordinates.flatten(1, 2))
    samples = samples.unflatten(2, point_coordinates.shape[1:3])
    return samples.squeeze(3) if add_dim else samples
