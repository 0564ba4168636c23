"""Deformable convolution, versions 1 and 2."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from mylib.ops._batching import batch_first, map_by_loop

__all__ = ["DeformConv2d", "deform_conv2d"]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """A convolution in which every tap, at every output pixel, is moved by its own offset.

    Taps are read by bilinear interpolation, with zeros outside the map. The numbers of weight groups and of offset
    groups (G) follow from the shapes; each must divide C.

    Args:
        input: [N, C, H, W].
        offset: [N, 2 * G * kH * kW, H', W'], in input pixels. Channels run through the offset groups, then the taps
            row by row, then (y, x). H' and W' are the height and width that `conv2d` would give.
        weight: [out_channels, C / groups, kH, kW], of input's dtype.
        bias: [out_channels]. A wider dtype than input's widens the result.
        stride: Distance between output pixels: one number, or (height, width).
        padding: Zeros added on each side: one number, or (height, width).
        dilation: Distance between taps: one number, or (height, width).
        mask: [N, G * kH * kW, H', W'], a factor for each tap (version 2 of the operator).

    Returns:
        [N, out_channels, H', W'], of input's dtype, and channels-last if input is.
    """
    if not torch.jit.is_scripting():
        stride, padding, dilation = _as_pair(stride), _as_pair(padding), _as_pair(dilation)
    kernel_bias = _bias_for_the_kernel(weight, bias)
    output = torch.ops.mylib.deform_conv2d(input, offset, weight, kernel_bias, stride, padding, dilation, mask)
    return _add_remaining_bias(output, bias, kernel_bias)


@torch.fx.wrap
def _bias_for_the_kernel(weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """None for a bias whose dtype widens the result. Autocast chooses that dtype itself."""
    if not isinstance(bias, Tensor) or bias.dtype == weight.dtype or bias.is_complex():
        return bias
    widens = torch.promote_types(bias.dtype, weight.dtype) != weight.dtype and bias.shape == weight.shape[:1]
    if not torch.jit.is_scripting():
        widens = widens and (weight.is_meta or not torch.is_autocast_enabled(weight.device.type))
    return None if widens else bias.to(weight.dtype)


@torch.fx.wrap
def _add_remaining_bias(output: Tensor, bias: Tensor | None, added: Tensor | None) -> Tensor:
    return output + bias.view(-1, 1, 1) if added is None and bias is not None else output


def _as_pair(value: Any) -> Any:
    is_one = isinstance(value, (int, Integral, torch.SymInt)) or (isinstance(value, Tensor) and value.dim() == 0)
    return (value, value) if is_one else value


def _checked_pair(name: str, value: int | Sequence[int], least: int) -> tuple[int, int]:
    pair = tuple(_as_pair(value))
    if len(pair) != 2 or not all(isinstance(number, Integral) and int(number) >= least for number in pair):
        raise ValueError(f"DeformConv2d: {name} must be one number or two, each at least {least}, got {value}")
    return int(pair[0]), int(pair[1])


class DeformConv2d(nn.Module):
    """`deform_conv2d` with a learned weight and bias, shaped and initialised as those of `nn.Conv2d`.

    The caller supplies the offsets and the mask, usually from a plain convolution of the same input.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if groups < 1:
            raise ValueError(f"DeformConv2d: groups must be at least 1, got {groups}")
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if channels < 1 or channels % groups:
                raise ValueError(f"DeformConv2d: {name} must be a positive multiple of groups={groups}, got {channels}")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = _checked_pair("kernel_size", kernel_size, 1)
        self.stride = _checked_pair("stride", stride, 1)
        self.padding = _checked_pair("padding", padding, 0)
        self.dilation = _checked_pair("dilation", dilation, 1)
        self.groups = groups
        weight = torch.empty(out_channels, in_channels // groups, *self.kernel_size, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask)

    def extra_repr(self) -> str:
        defaults = {"kernel_size": None, "stride": None, "padding": (0, 0), "dilation": (1, 1), "groups": 1}
        options = [f"{name}={getattr(self, name)}" for name, usual in defaults.items() if getattr(self, name) != usual]
        no_bias = ["bias=False"] if self.bias is None else []
        return ", ".join([str(self.in_channels), str(self.out_channels), *options, *no_bias])


# Under vmap, entries that share their parameters become more images. Otherwise each becomes its own set of weight
# groups and offset groups.

_forward = torch.ops.mylib.deform_conv2d.default
_backward = torch.ops.mylib._deform_conv2d_backward.default


def _fold(tensor: Tensor | None, dim: int | None, size: int, into: int) -> Tensor | None:
    """`tensor` with the mapped dimension merged into its dimension `into`."""
    return None if tensor is None else batch_first(tensor, dim, size).movedim(0, into).flatten(into, into + 1)


def _unfold(tensor: Tensor, size: int, dim: int) -> Tensor:
    return tensor.unflatten(dim, (size, tensor.shape[dim] // size))


def _one_entry(arg: Any, dim: Any) -> Any:
    """The shape and dtype of one entry of an argument, as a meta tensor."""
    if not isinstance(arg, Tensor):
        return arg
    return torch.empty([n for i, n in enumerate(arg.shape) if i != dim], dtype=arg.dtype, device="meta")


@torch.library.register_vmap(_forward)
def _vmap_forward(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
    size = info.batch_size
    if size == 0:
        return map_by_loop(_forward, info, in_dims, *args)
    _forward(*map(_one_entry, args, in_dims))  # folding could make wrong shapes fit
    into = 1 if any(dim is not None for dim in in_dims[2:4]) else 0

    folded = list(args)  # without the trailing arguments that have their default value
    for position, (arg, dim) in enumerate(zip(args, in_dims, strict=True)):
        is_parameter = position in (2, 3)
        if isinstance(arg, Tensor) and (into == 1 or not is_parameter):
            folded[position] = _fold(arg, dim, size, 0 if is_parameter else into)
    return _unfold(_forward(*folded), size, into), into


@torch.library.register_vmap(_backward)
def _vmap_backward(info: Any, in_dims: tuple[Any, ...], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    size = info.batch_size
    if size == 0:
        return map_by_loop(_backward, info, in_dims, *args)
    _backward(*map(_one_entry, args, in_dims))
    grad, input, offset, weight, stride, padding, dilation, mask, wanted = args
    into = 1 if in_dims[3] is not None or wanted & 0b01100 else 0  # each entry has its own weight and bias gradients

    maps = [_fold(tensor, dim, size, into) for tensor, dim in zip((grad, input, offset), in_dims, strict=False)]
    weight = _fold(weight, in_dims[3], size, 0) if into == 1 else weight
    results = _backward(*maps, weight, stride, padding, dilation, _fold(mask, in_dims[7], size, into), wanted)
    dims = tuple(into if result.dim() > 1 and position != 2 else 0 for position, result in enumerate(results))
    return tuple(_unfold(result, size, dim) for result, dim in zip(results, dims, strict=True)), dims
