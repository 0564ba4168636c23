"""Other spellings of the torch functions that an exporter or a runtime lacks or gets wrong.

A definition may use them all: they are replaced while an exporter traces it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mylib.onnx._reshaping import flatten, reshape, unflatten

# The default exporter's optimiser drops `+ c` for c within 1e-8 of 0, and `* c` for c within 1e-5 of 1.
_NEARLY_NEUTRAL = 1e-4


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


def _any(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The default exporter's is true for no elements."""
    return input.bool().float().sum(*args, **kwargs) > 0


def _trunc(input: Tensor) -> Tensor:
    return torch.where(input < 0, input.ceil(), input.floor())


def _expm1(input: Tensor) -> Tensor:
    """As accurate near 0, which exp(x) - 1 is not."""
    series = input * (1 + input / 2 * (1 + input / 3 * (1 + input / 4 * (1 + input / 5))))
    return torch.where(input.abs() < 0.1, series, input.exp() - 1)


def _log1p(input: Tensor) -> Tensor:
    """As accurate near 0, which log(1 + x) is not. The ratio undoes the rounding of the sum."""
    total = 1 + input
    return torch.where(total == 1, input, total.log() * torch.where(input < 1, input / (total - 1), 1))


def _sigmoid(input: Tensor) -> Tensor:
    """ONNX Runtime's is right only to about 1e-7, which is all of it below a logit of -16."""
    odds = (-input.abs()).exp()
    return torch.where(input < 0, odds, 1) / (1 + odds)


def _logsigmoid(input: Tensor) -> Tensor:
    """The exporters write log(sigmoid(x))."""
    return input.clamp(max=0) - _log1p((-input.abs()).exp())


def _where(condition: Tensor, input: Any, other: Any) -> Tensor:
    """ONNX Runtime does not choose among booleans."""
    if all(getattr(choice, "dtype", None) == torch.bool for choice in (input, other)):
        return (condition & input) | (~condition & other)
    return torch.where(condition, input, other)


def _is_nearly(neutral: int, operand: Any) -> bool:
    return isinstance(operand, float) and 0 < abs(operand - neutral) < _NEARLY_NEUTRAL


def _sum(function: Any, sign: int, input: Any, other: Any, **options: Any) -> Any:
    """x + c as c - (-x), which has the same bits, and which no optimiser can take for x."""
    if _is_nearly(0, other) and not options:
        return sign * other - (-input)
    return function(input, other, **options)


def _product(function: Any, input: Any, other: Any, **options: Any) -> Any:
    """x * c as -x * -c, and x / c likewise."""
    return function(-input, -other) if _is_nearly(1, other) and not options else function(input, other, **options)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "reshape": reshape,
    "flatten": flatten,
    "unflatten": unflatten,
    "sort": _sort,
    "any": _any,
    "trunc": _trunc,
    "expm1": _expm1,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "add": partial(_sum, torch.add, 1),
    "sub": partial(_sum, torch.sub, -1),
    "mul": partial(_product, torch.mul),
    "div": partial(_product, torch.div),
}
_SPELLINGS = {getattr(owner, name): spelling for name, spelling in _BY_NAME.items() for owner in (torch, Tensor)}
_SPELLINGS |= {torch.where: _where, Tensor.where: lambda input, condition, other: _where(condition, input, other)}
_SPELLINGS |= {functional.logsigmoid: _logsigmoid}
