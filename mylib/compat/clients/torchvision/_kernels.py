"""torchvision's kernels, with their schemas, strides and auxiliary results, computed by mylib.

They sit below torchvision's autocast and autograd rules, so those stay in force. A forward pass of either library can
be followed by a backward pass of the other. Each has the name and the parameters that torchvision's schema has.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from mylib._torch import DispatchKey, DispatchKeySet, ExcludeDispatchKeyGuard

_ops = torch.ops.mylib
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA)
_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])

KERNELS: dict[str, Callable[..., Any]] = {}


def _kernel(function: _Kernel) -> _Kernel:
    KERNELS[function.__name__] = function
    return function


def _dense(tensor: Tensor) -> Tensor:
    """With the strides of a new tensor, in dimensions of size 1 too."""
    return tensor.contiguous().resize_(tensor.shape, memory_format=torch.contiguous_format)


def _with_channel_mapping(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Adds the input channel that each bin read."""
    channels = torch.arange(math.prod(pooled.shape[1:]), dtype=torch.int32, device=pooled.device)
    return pooled, pooled.new_empty(pooled.shape, dtype=torch.int32).copy_(channels.view(pooled.shape[1:]))


@_kernel
def nms(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return _ops.nms.default(dets, scores, iou_threshold)


@_kernel
def box_iou_rotated(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return _ops.box_iou_rotated(boxes1, boxes2).float()


# fmt: off
@_kernel
def roi_align(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    return _ops.roi_align(input, rois, (pooled_height, pooled_width), spatial_scale, sampling_ratio, aligned)


@_kernel
def _roi_align_backward(
    grad: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int,
    batch_size: int, channels: int, height: int, width: int, sampling_ratio: int, aligned: bool,
) -> Tensor:
    shape = batch_size, channels, height, width
    return _ops._roi_align_backward(grad, rois, shape, False, spatial_scale, sampling_ratio, aligned)


@_kernel
def roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    return _ops._roi_pool_with_argmax(input, rois, (pooled_height, pooled_width), spatial_scale)


@_kernel
def _roi_pool_backward(
    grad: Tensor, rois: Tensor, argmax: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int,
    batch_size: int, channels: int, height: int, width: int,
) -> Tensor:
    return _ops._roi_pool_backward(grad, rois, (batch_size, channels, height, width), False, argmax)


@_kernel
def ps_roi_align(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    size = pooled_height, pooled_width
    return _with_channel_mapping(_ops.ps_roi_align(input, rois, size, spatial_scale, sampling_ratio))


@_kernel
def _ps_roi_align_backward(
    grad: Tensor, rois: Tensor, channel_mapping: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int,
    sampling_ratio: int, batch_size: int, channels: int, height: int, width: int,
) -> Tensor:
    shape = batch_size, channels, height, width
    return _ops._ps_roi_align_backward(grad, rois, shape, False, spatial_scale, sampling_ratio)


@_kernel
def ps_roi_pool(
    input: Tensor, rois: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int
) -> tuple[Tensor, Tensor]:
    return _with_channel_mapping(_ops.ps_roi_pool(input, rois, (pooled_height, pooled_width), spatial_scale))


@_kernel
def _ps_roi_pool_backward(
    grad: Tensor, rois: Tensor, channel_mapping: Tensor, spatial_scale: float, pooled_height: int, pooled_width: int,
    batch_size: int, channels: int, height: int, width: int,
) -> Tensor:
    return _ops._ps_roi_pool_backward(grad, rois, (batch_size, channels, height, width), False, spatial_scale)


# Under CPU autocast, for which torchvision's deform_conv2d has no rule, a half-precision input meets float32 weights.
# These two then do what its rule for CUDA does: they compute in float32 and return the input's dtype.


@_kernel
def deform_conv2d(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, stride_h: int, stride_w: int,
    pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, groups: int, offset_groups: int, use_mask: bool,
) -> Tensor:
    dtype, used_mask = torch.promote_types(input.dtype, weight.dtype), mask if use_mask else None
    window = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    with ExcludeDispatchKeyGuard(_AUTOCAST):
        output = _ops.deform_conv2d(input.to(dtype), offset, weight.to(dtype), bias.to(dtype), *window, used_mask)
    # torchvision adds the bias last, so a wider one widens the result.
    return _dense(output.to(torch.promote_types(dtype, bias.dtype) if input.dtype == weight.dtype else input.dtype))


_ALL_GRADIENTS, _ALL_BUT_THE_MASKS = 0b11111, 0b01111


@_kernel
def _deform_conv2d_backward(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, stride_h: int,
    stride_w: int, pad_h: int, pad_w: int, dilation_h: int, dilation_w: int, groups: int, offset_groups: int,
    use_mask: bool,
) -> tuple[Tensor, ...]:
    dtype, used_mask = torch.promote_types(input.dtype, weight.dtype), mask if use_mask else None
    window = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w)
    wanted = _ALL_GRADIENTS if use_mask else _ALL_BUT_THE_MASKS
    with ExcludeDispatchKeyGuard(_AUTOCAST):
        of_input, of_offset, of_weight, of_bias, of_mask = _ops._deform_conv2d_backward(
            grad.to(dtype), input.to(dtype), offset, weight.to(dtype), *window, used_mask, wanted
        )
    gradients = of_input, of_weight, of_offset, of_mask if use_mask else torch.zeros_like(mask), of_bias
    sources = input, weight, offset, mask, bias
    return tuple(_dense(gradient.to(source.dtype)) for gradient, source in zip(gradients, sources, strict=True))
# fmt: on
