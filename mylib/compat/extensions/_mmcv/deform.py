"""mmcv's two deformable convolutions. Their scratch tensors, `columns` and `ones`, and `im2col_step` are not needed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mylib import ops

# The bits that ask mylib's backward operator for each gradient.
_INPUT, _OFFSET, _WEIGHT, _BIAS, _MASK = (1 << bit for bit in range(5))


class _Geometry(NamedTuple):
    """Each as (height, width)."""

    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]


def _convolve(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, geometry: _Geometry
) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):  # mmcv has chosen the dtype
        return ops.deform_conv2d(input, offset, weight, bias, *geometry, mask)


def _gradients(
    grad: Tensor, input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, geometry: _Geometry, wanted: int
) -> Sequence[Tensor]:
    """Those of the input, the offset, the weight, the bias and the mask."""
    with torch.autocast(input.device.type, enabled=False):
        gradients = torch.ops.mylib._deform_conv2d_backward(grad, input, offset, weight, *geometry, mask, wanted)
    if wanted & _OFFSET:
        gradients[1].masked_fill_(_is_one_pixel_before_the_map(offset, weight.shape[2:], geometry), 0)
    return gradients


def _is_one_pixel_before_the_map(offset: Tensor, kernel: Sequence[int], geometry: _Geometry) -> Tensor:
    """mmcv gives no slope to a tap at -1 exactly, which is where a new layer's zero offsets put those of the border."""
    axes = []
    for taps, pixels, stride, padding, dilation in zip(kernel, offset.shape[2:], *geometry, strict=True):
        steps = torch.arange(max(taps, pixels), device=offset.device, dtype=torch.float32)
        axes.append(steps[:taps, None] * dilation + steps[:pixels] * stride - padding)
    rows, columns = torch.broadcast_tensors(axes[0][:, None, :, None], axes[1][None, :, None, :])
    positions = torch.stack([rows, columns], 2).flatten(0, 2)
    return (offset.unflatten(1, (-1, len(positions))) + positions == -1).flatten(1, 2)


def _check_groups(input: Tensor, weight: Tensor, group: int) -> None:
    if input.shape[1] != weight.shape[1] * group:
        raise ValueError(f"deform_conv: input must have {weight.shape[1] * group} channels, got {input.shape[1]}")


def _read_flat(name: str, maps: Tensor, channels: int, output: Tensor) -> Tensor:
    """mmcv's second version takes each image's first numbers as maps of the output's size, whatever their shape."""
    shape = channels, *output.shape[2:]
    if maps.shape[1:] == shape:
        return maps
    if maps.shape[1:].numel() < math.prod(shape):
        raise ValueError(
            f"modulated_deform_conv: {name} must hold {list(shape)} for each image, got {list(maps.shape)}"
        )
    return maps.flatten(1)[:, : math.prod(shape)].unflatten(1, shape)


def _write_flat(maps: Tensor, values: Tensor) -> None:
    if maps.shape != values.shape:
        values = torch.cat([values.flatten(1), maps.flatten(1)[:, values.shape[1:].numel() :]], 1).view(maps.shape)
    maps.copy_(values)


@torch.no_grad()
def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    _check_groups(input, weight, group)
    if offset.shape[1] != (channels := 2 * deformable_group * kH * kW):
        raise ValueError(f"deform_conv: offset must have {channels} channels, got {offset.shape[1]}")
    output.copy_(
        _convolve(input, offset, weight, None, None, _Geometry((dH, dW), (padH, padW), (dilationH, dilationW)))
    )


@torch.no_grad()
def deform_conv_backward_input(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradInput: Tensor, gradOffset: Tensor, weight: Tensor,
    columns: Tensor, kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, im2col_step: int,
) -> None:  # fmt: skip
    geometry = _Geometry((dH, dW), (padH, padW), (dilationH, dilationW))
    of_input, of_offset, *_ = _gradients(gradOutput, input, offset, weight, None, geometry, _INPUT | _OFFSET)
    gradInput.add_(of_input)
    gradOffset.copy_(of_offset)


@torch.no_grad()
def deform_conv_backward_parameters(
    input: Tensor, offset: Tensor, gradOutput: Tensor, gradWeight: Tensor, columns: Tensor, ones: Tensor,
    kW: int, kH: int, dW: int, dH: int, padW: int, padH: int, dilationW: int, dilationH: int,
    group: int, deformable_group: int, scale: float, im2col_step: int,
) -> None:  # fmt: skip
    geometry = _Geometry((dH, dW), (padH, padW), (dilationH, dilationW))
    # The weight's gradient depends only on the weight's shape.
    gradWeight.add_(_gradients(gradOutput, input, offset, gradWeight, None, geometry, _WEIGHT)[2], alpha=scale)


@torch.no_grad()
def modulated_deform_conv_forward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, output: Tensor,
    columns: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    _check_groups(input, weight, group)
    taps = deformable_group * kernel_h * kernel_w
    offset, mask = _read_flat("offset", offset, 2 * taps, output), _read_flat("mask", mask, taps, output)
    geometry = _Geometry((stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w))
    output.copy_(_convolve(input, offset, weight, bias if with_bias else None, mask, geometry))


@torch.no_grad()
def modulated_deform_conv_backward(
    input: Tensor, weight: Tensor, bias: Tensor, ones: Tensor, offset: Tensor, mask: Tensor, columns: Tensor,
    grad_input: Tensor, grad_weight: Tensor, grad_bias: Tensor, grad_offset: Tensor, grad_mask: Tensor,
    grad_output: Tensor, kernel_h: int, kernel_w: int, stride_h: int, stride_w: int, pad_h: int, pad_w: int,
    dilation_h: int, dilation_w: int, group: int, deformable_group: int, with_bias: bool,
) -> None:  # fmt: skip
    taps = deformable_group * kernel_h * kernel_w
    offset, mask = _read_flat("offset", offset, 2 * taps, grad_output), _read_flat("mask", mask, taps, grad_output)
    geometry = _Geometry((stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w))
    wanted = _INPUT | _OFFSET | _WEIGHT | _MASK | (_BIAS if with_bias else 0)
    of_input, of_offset, of_weight, of_bias, of_mask = _gradients(
        grad_output, input, offset, weight, mask, geometry, wanted
    )
    grad_input.add_(of_input)
    grad_weight.add_(of_weight)
    if with_bias:
        grad_bias.add_(of_bias)
    _write_flat(grad_offset, of_offset)
    _write_flat(grad_mask, of_mask)
