"""Replaces the sampling that libraries write with `grid_sample`, and returns the dtype that `grid_sample` would."""

from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients._dtypes import float_dtype, is_autocast, widened_on_cuda


def grid_sample_dtype(maps: Tensor, points: Tensor) -> torch.dtype:
    """Autocast runs it in float32 on a CPU, and in the wider of the two dtypes on CUDA."""
    dtype = float_dtype(maps, points)
    return torch.float32 if maps.device.type == "cpu" and is_autocast(maps) else dtype


def attend(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor) -> Tensor:
    """Deformable attention, as a weighted sum of such samples."""
    dtype = torch.promote_types(grid_sample_dtype(value, locations), float_dtype(value, weights))
    return ops.ms_deform_attn(value.to(widened_on_cuda(dtype, value)), shapes, locations, weights)
