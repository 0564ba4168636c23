"""What it means for two results to agree."""

from collections.abc import Sequence

import torch
from torch import Tensor

LARGEST_ORDINARY = 1e4  # a larger value counts as huge, and may drown its neighbours
UNDERFLOW = torch.finfo(torch.float32).tiny


def as_tuple(result) -> tuple[Tensor, ...]:
    """The tensors of a result, in order, out of any tuples and lists."""
    return (result,) if isinstance(result, Tensor) else tuple(tensor for item in result for tensor in as_tuple(item))


def largest_finite(tensor: Tensor) -> float:
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def assert_matches(actual, expected, tolerance: float, note: str = "", excused: Sequence[float] = ()) -> None:
    """Indices exactly. Values within `tolerance` of the largest in their tensor, plus one rounding to their dtype.

    `excused` has a further error for each of the first tensors.
    """
    for position, (got, wanted) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        got, wanted = got.detach().cpu(), wanted.detach().cpu()
        if _are_equal(got, wanted):
            continue
        slack = 0.0
        if got.is_floating_point() and wanted.is_floating_point():
            scale, limits = largest_finite(wanted), torch.finfo(got.dtype)
            slack = tolerance * scale + limits.eps * max(scale, limits.tiny) + UNDERFLOW
            slack += excused[position] if position < len(excused) else 0.0
            got, wanted = got.double(), wanted.double()
        _assert_within(got, wanted, slack, f"{note} result {position}")


def assert_identical(actual, expected, note: str = "") -> None:
    """The same shapes, dtypes and values, with NaN in the same places."""
    for position, (got, wanted) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        if not _are_equal(got, wanted):
            _assert_within(got.detach(), wanted.detach(), 0.0, f"{note} result {position}")


def _are_equal(got: Tensor, wanted: Tensor) -> bool:
    """The usual case, which torch.testing takes many times as long to see."""
    return got.dtype == wanted.dtype and got.device == wanted.device and torch.equal(got, wanted)


def _assert_within(got: Tensor, wanted: Tensor, slack: float, note: str) -> None:
    torch.testing.assert_close(got, wanted, rtol=0, atol=slack, equal_nan=True, msg=lambda text: f"{note}: {text}")
