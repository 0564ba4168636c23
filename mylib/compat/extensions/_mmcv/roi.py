"""mmcv's RoIAlign, upright and rotated. The backward functions add to `grad_input`."""

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.extensions._mmcv.overlaps import in_degrees
from mylib.compat.extensions._mmcv.roi_max import add_max_gradient, pool_max

_MAX_MODE = 0


@torch.no_grad()
def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode == _MAX_MODE:
        pool_max(input, rois, output, argmax_y, argmax_x, spatial_scale, sampling_ratio, aligned)
    else:
        output.copy_(
            ops.roi_align(input, rois, (aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned)
        )


@torch.no_grad()
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode == _MAX_MODE:
        add_max_gradient(grad_output, rois, argmax_y, argmax_x, grad_input)
    else:
        options = spatial_scale, sampling_ratio, aligned
        grad_input.add_(torch.ops.mylib._roi_align_backward(grad_output, rois, grad_input.shape, False, *options))


@torch.no_grad()
def roi_align_rotated_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    boxes, size = in_degrees(rois, clockwise), (pooled_height, pooled_width)
    output.copy_(ops.roi_align_rotated(input, boxes, size, spatial_scale, sampling_ratio, aligned))


@torch.no_grad()
def roi_align_rotated_backward(
    grad_output: Tensor,
    rois: Tensor,
    grad_input: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    boxes, options = in_degrees(rois, clockwise), (spatial_scale, sampling_ratio, aligned)
    grad_input.add_(torch.ops.mylib._roi_align_rotated_backward(grad_output, boxes, grad_input.shape, False, *options))
