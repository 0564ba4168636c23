"""Other spellings of the torch functions that an exporter or a runtime lacks, so that a definition may use them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def portable(form: Callable[..., Any]) -> Callable[..., Any]:
    def respelled(*args: Any, **kwargs: Any) -> Any:
        with _Respelling():
            return form(*args, **kwargs)

    return respelled


class _Respelling(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _SPELLINGS.get(function, function)(*args, **(kwargs or {}))


def _sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    """ONNX's sort is always stable."""
    return torch.sort(input, dim, descending)


def _trunc(input: Tensor) -> Tensor:
    return torch.where(input < 0, input.ceil(), input.floor())


def _expm1(input: Tensor) -> Tensor:
    """As accurate near 0, which exp(x) - 1 is not."""
    series = input * (1 + input / 2 * (1 + input / 3 * (1 + input / 4 * (1 + input / 5))))
    return torch.where(input.abs() < 0.1, series, input.exp() - 1)


def _where(condition: Tensor, input: Any, other: Any) -> Tensor:
    """ONNX Runtime does not choose among booleans."""
    if all(getattr(choice, "dtype", None) == torch.bool for choice in (input, other)):
        return (condition & input) | (~condition & other)
    return torch.where(condition, input, other)


_BY_NAME: dict[str, Callable[..., Any]] = {"sort": _sort, "trunc": _trunc, "expm1": _expm1}
_SPELLINGS = {getattr(owner, name): spelling for name, spelling in _BY_NAME.items() for owner in (torch, Tensor)}
_SPELLINGS |= {torch.where: _where, Tensor.where: lambda input, condition, other: _where(condition, input, other)}
