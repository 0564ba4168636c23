"""What it means for two results to agree."""

import torch
from torch import Tensor


def as_tuple(result) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def assert_matches(actual, expected, tolerance: float, note: str = "") -> None:
    """Indices exactly. Values within `tolerance` of their scale, plus one rounding to the dtype of `actual`."""
    for position, (got, wanted) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        got, wanted = got.detach().cpu(), wanted.detach().cpu()
        slack = 0.0
        if got.is_floating_point() and wanted.is_floating_point():
            scale = wanted.double().nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0.0
            slack = tolerance * max(scale, 1) + torch.finfo(got.dtype).eps * scale
            got, wanted = got.double(), wanted.double()
        _assert_within(got, wanted, slack, f"{note} result {position}")


def assert_identical(actual, expected, note: str = "") -> None:
    """The same shapes, dtypes and values, with NaN in the same places."""
    for position, (got, wanted) in enumerate(zip(as_tuple(actual), as_tuple(expected), strict=True)):
        _assert_within(got.detach(), wanted.detach(), 0.0, f"{note} result {position}")


def _assert_within(got: Tensor, wanted: Tensor, slack: float, note: str) -> None:
    torch.testing.assert_close(got, wanted, rtol=0, atol=slack, equal_nan=True, msg=lambda text: f"{note}: {text}")
