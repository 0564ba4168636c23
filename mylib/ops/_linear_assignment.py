"""The matching of least total cost."""

import torch
from torch import Tensor

from mylib.ops._definition import through_the_cpu

__all__ = ["linear_assignment"]


def linear_assignment(costs: Tensor, counts: Tensor | None = None) -> Tensor:
    """Matches columns to rows, one to one, at the least total cost, for each matrix of a batch.

    Args:
        costs: [..., Q, T]. A cost that is NaN or infinite, of either sign, is worse than any finite one.
        counts: integers that broadcast to [...]. Only a matrix's first so many columns take part.

    Returns:
        Each column's row, as int64 [..., T]. Padding gets -1, and so do the columns that are left over when there
        are more columns than rows.
    """
    return torch.ops.mylib.linear_assignment(costs, counts)


through_the_cpu("linear_assignment")
