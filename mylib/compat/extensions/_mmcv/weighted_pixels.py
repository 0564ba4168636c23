"""Weighted sums of a map's pixels, which are all that CARAFE and deformable RoI pooling compute.

With the pixels as the rows of a table, each sum is a bag of `embedding_bag`. That stores no copy of the pixels that it
reads, and has the gradients of both the table and the weights on every device.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


def weighted_sums(table: Tensor, rows: Tensor, weights: Tensor, starts: Tensor | None = None) -> Tensor:
    """One for each row of `rows` and `weights`, or, if they are flat, from each of `starts` up to the next."""
    dtype = torch.promote_types(table.dtype, torch.float32)
    return embedding_bag(rows, table.to(dtype), starts, mode="sum", per_sample_weights=weights.to(dtype))


def gradients_of(function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        result = function(*leaves)
        return torch.autograd.grad(result, leaves, upstream.to(result.dtype))
