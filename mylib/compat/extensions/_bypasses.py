"""Replacements for Python functions that run where an extension has no kernel, or that use it for one small step."""

from torch import Tensor

from mylib import ops
from mylib.compat.extensions._mmcv.carafe import reassemble
from mylib.compat.extensions._mmcv.masked_conv import masked_conv2d  # noqa: F401
from mylib.compat.extensions._mmcv.overlaps import from_clockwise_radians


def multi_scale_deformable_attn_pytorch(
    value: Tensor, value_spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return ops.ms_deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights)


def diff_iou_rotated_2d(box1: Tensor, box2: Tensor) -> Tensor:
    """[B, N, 5] twice, to [B, N]."""
    first, second = (from_clockwise_radians(boxes.flatten(0, 1)) for boxes in (box1, box2))
    return 1 - ops.box_iou_rotated_loss(first, second).view(box1.shape[:2])


def carafe_naive(features: Tensor, masks: Tensor, kernel_size: int, group_size: int, scale_factor: int) -> Tensor:
    """mmcv's own backward asserts that it is on a GPU."""
    return reassemble(features, masks, kernel_size, group_size, scale_factor).contiguous()
