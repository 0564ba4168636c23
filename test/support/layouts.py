"""The same values in other strides."""

import torch
from torch import Tensor


def reversed_dimensions(tensor: Tensor) -> Tensor:
    order = list(range(tensor.dim()))[::-1]
    return tensor.permute(order).contiguous().permute(order)


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def with_gaps(tensor: Tensor) -> Tensor:
    """A view that starts inside its storage and skips elements. Those are NaN, so that reading one shows."""
    if tensor.dim() == 0:
        return tensor
    shape = [size + 1 for size in tensor.shape[:-1]] + [2 * tensor.shape[-1] + 1]
    storage = tensor.new_full(shape, torch.nan if tensor.is_floating_point() else -1)
    return storage[(*[slice(1, None)] * (tensor.dim() - 1), slice(1, None, 2))].copy_(tensor)


def unaligned(tensor: Tensor) -> Tensor:
    """Contiguous, one element past an aligned address."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def expanded(tensor: Tensor, dim: int) -> Tensor:
    """The first slice along `dim`, repeated with stride 0. Unlike the layouts above, it changes the values."""
    return tensor.narrow(dim, 0, 1).expand(tensor.shape) if tensor.dim() and tensor.numel() else tensor


LAYOUTS = (reversed_dimensions, channels_last, with_gaps, unaligned)
