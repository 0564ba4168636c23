"""torchvision's operators, with their schemas, strides and auxiliary results, computed by mylib.

They sit below torchvision's autocast and autograd rules, so those stay in force. A forward pass of either library can
be followed by a backward pass of the other.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ops = torch.ops.mylib
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


def _dense(tensor: Tensor) -> Tensor:
    """With the strides of a new tensor, in dimensions of size 1 too."""
    return tensor.contiguous().resize_(tensor.shape, memory_format=torch.contiguous_format)


def _with_channel_mapping(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Adds the input channel that each bin read."""
    channels = torch.arange(math.prod(pooled.shape[1:]), dtype=torch.int32, device=pooled.device)
    return pooled, pooled.new_empty(pooled.shape, dtype=torch.int32).copy_(channels.view(pooled.shape[1:]))


def _roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, *sampling: Any) -> Tensor:
    return _ops.roi_align(input, rois, (height, width), scale, *sampling)


def _roi_align_backward(grad: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Tensor:
    return _ops._roi_align_backward(grad, rois, rest[:4], False, scale, *rest[4:])


def _roi_pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, Tensor]:
    return _ops._roi_pool_with_argmax(input, rois, (height, width), scale)


def _roi_pool_backward(grad: Tensor, rois: Tensor, argmax: Tensor, *rest: Any) -> Tensor:
    return _ops._roi_pool_backward(grad, rois, rest[-4:], False, argmax)


def _ps_roi_align(input: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int) -> Any:
    return _with_channel_mapping(_ops.ps_roi_align(input, rois, (height, width), scale, ratio))


def _ps_roi_align_backward(grad: Tensor, rois: Tensor, mapping: Tensor, scale: float, *rest: Any) -> Tensor:
    return _ops._ps_roi_align_backward(grad, rois, rest[-4:], False, scale, rest[2])


def _ps_roi_pool(input: Tensor, rois: Tensor, scale: float, height: int, width: int) -> Any:
    return _with_channel_mapping(_ops.ps_roi_pool(input, rois, (height, width), scale))


def _ps_roi_pool_backward(grad: Tensor, rois: Tensor, mapping: Tensor, scale: float, *rest: Any) -> Tensor:
    return _ops._ps_roi_pool_backward(grad, rois, rest[-4:], False, scale)


# Under CPU autocast, for which torchvision's deform_conv2d has no rule, a half-precision input meets float32 weights.
# These two then do what its rule for CUDA does: they compute in float32 and return the input's dtype.


def _deform_conv2d(input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any) -> Tensor:
    dtype, used_mask = torch.promote_types(input.dtype, weight.dtype), mask if options[-1] else None
    window = options[0:2], options[2:4], options[4:6]
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        output = _ops.deform_conv2d(input.to(dtype), offset, weight.to(dtype), bias.to(dtype), *window, used_mask)
    return _dense(output.to(input.dtype))


def _deform_conv2d_backward(
    grad: Tensor, input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    dtype, used_mask = torch.promote_types(input.dtype, weight.dtype), mask if options[-1] else None
    window, wanted = (options[0:2], options[2:4], options[4:6]), 0b01111 if used_mask is None else 0b11111
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        of_input, of_offset, of_weight, of_bias, of_mask = _ops._deform_conv2d_backward(
            grad.to(dtype), input.to(dtype), offset, weight.to(dtype), *window, used_mask, wanted
        )
    gradients = of_input, of_weight, of_offset, torch.zeros_like(mask) if used_mask is None else of_mask, of_bias
    sources = input, weight, offset, mask, bias
    return tuple(_dense(gradient.to(source.dtype)) for gradient, source in zip(gradients, sources, strict=True))


def are_moderate(coordinates: Tensor, scale: float) -> bool:
    """torchvision crashes on coordinates that are not finite, and takes gigabytes for huge boxes."""
    return bool((coordinates.detach().double().abs() * abs(scale) <= 4096).all())


def _rois_are_moderate(first: Tensor, rois: Tensor, *rest: Any) -> bool:
    return are_moderate(rois[:, 1:], next(value for value in rest if isinstance(value, float)))


class Kernel(NamedTuple):
    run: Callable[..., Any]
    arguments: str
    """The first letter of each argument's type in torchvision's schema."""
    is_safe: Callable[..., bool] | None = _rois_are_moderate


KERNELS = {
    "nms": Kernel(_ops.nms.default, "TTf", None),
    "roi_align": Kernel(_roi_align, "TTfiiib"),
    "_roi_align_backward": Kernel(_roi_align_backward, "TTfiiiiiiib"),
    "roi_pool": Kernel(_roi_pool, "TTfii"),
    "_roi_pool_backward": Kernel(_roi_pool_backward, "TTTfiiiiii"),
    "ps_roi_align": Kernel(_ps_roi_align, "TTfiii"),
    "_ps_roi_align_backward": Kernel(_ps_roi_align_backward, "TTTfiiiiiii"),
    "ps_roi_pool": Kernel(_ps_roi_pool, "TTfii"),
    "_ps_roi_pool_backward": Kernel(_ps_roi_pool_backward, "TTTfiiiiii"),
    "deform_conv2d": Kernel(_deform_conv2d, "TTTTTiiiiiiiib", lambda *args: are_moderate(args[2], 1e-5)),
    "_deform_conv2d_backward": Kernel(_deform_conv2d_backward, "TTTTTTiiiiiiiib", lambda *a: are_moderate(a[3], 1e-5)),
}
