"""Lets a replacement read from the device once, where plain code would read many times.

On a GPU, each read of a value waits for all the work before it. So does a result whose size depends on values.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def indices_of_each(masks: Sequence[Tensor]) -> list[Tensor]:
    """Where each bool vector is set. It reads once for all of them, where `nonzero` would read once for each."""
    if not len(masks):
        return []
    counts = torch.stack([mask.count_nonzero() for mask in masks]).tolist()
    return [
        torch.searchsorted(mask.cumsum(0), torch.arange(1, count + 1, device=mask.device))
        for mask, count in zip(masks, counts, strict=True)
    ]
