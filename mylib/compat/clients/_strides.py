"""Gives a replacement's result the original's strides.

Plain torch code stores its result in an order that follows its input's strides. mylib's results are contiguous.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def in_the_originals_order(result: Tensor, original: Callable[..., Tensor], **sets: Tensor) -> Tensor:
    """`result`, stored as the original would store it. For permuted sets of boxes, a call on a corner of each tells."""
    if result.dim() < 2 or all(map(_is_in_order, sets.values())):
        return result
    with torch.no_grad():
        corner = original(**{name: boxes[(slice(2),) * (boxes.dim() - 1)] for name, boxes in sets.items()})
    order = [dim for _, dim in sorted((-corner.stride(dim), dim) for dim in range(result.dim()))]
    return result.permute(order).contiguous().permute([order.index(dim) for dim in range(result.dim())])


def _is_in_order(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    steps = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and step]
    return all(steps[i] >= steps[i + 1] for i in range(len(steps) - 1))
