"""The dtypes that plain torch code gives, with and without autocast.

mylib's operators compute 16-bit input in float32. A replacement rounds their result once, to the original's dtype.
"""

import torch
from torch import Tensor

from mylib.compat._pair import Declined

HALVES = (torch.float16, torch.bfloat16)


def float_dtype(*tensors: Tensor) -> torch.dtype:
    """That of arithmetic on these tensors. It declines all but float64 alone, and the mixes that autocast gives."""
    dtype = tensors[0].dtype
    if all(tensor.dtype == dtype for tensor in tensors) and dtype in (torch.float32, torch.float64, *HALVES):
        return dtype
    if all(tensor.dtype in (torch.float32, *HALVES) for tensor in tensors):
        return torch.float32
    raise Declined("for tensors that are not floating, or that mix float64 with another dtype")


def widened(tensor: Tensor) -> Tensor:
    """In float32 if it has 16 bits, and otherwise as it is."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def is_autocast(tensor: Tensor) -> bool:
    """Whether autocast is on for its device, and would touch it."""
    return tensor.dtype != torch.float64 and torch.is_autocast_enabled(tensor.device.type)


def widened_on_cuda(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """After `exp`, `pow`, `sum`, `softmax` or `interpolate`. Autocast runs those in float32 on CUDA only."""
    return torch.float32 if like.is_cuda and is_autocast(like) else dtype
