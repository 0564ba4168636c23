"""Walks, copies and compares what functions take and return: tensors, arrays and plain values, nested in any way."""

import copy
import math
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_ROUNDING = {torch.float64: 1e-10, torch.float32: 1e-4}


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    if isinstance(value, Mapping):
        return tensors_in(list(value.values()))
    return tensors_in(vars(value)) if is_record(value) else []


def is_record(value: Any) -> bool:
    """Whether it is an object that only holds data."""
    is_dataclass = hasattr(type(value), "__dataclass_fields__") and hasattr(value, "__dict__")
    return is_dataclass or isinstance(value, SimpleNamespace)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy with `function(tensor)` for each tensor. Containers and arrays are new, and other objects are shared."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_tensors(function, item) for item in value))
    if isinstance(value, MutableMapping):
        duplicate = copy.copy(value)
        for key, item in value.items():
            duplicate[key] = map_tensors(function, item)
        return duplicate
    if is_record(value):
        record = copy.copy(value)
        vars(record).update(map_tensors(function, vars(value)))
        return record
    return copy.copy(value) if _is_array(value) else value


def mismatch(
    ours: Any, expected: Any, flips: float = 0.0, dtypes: bool = True, where: str = "", rounding: float = 0.0
) -> str | None:
    """The first difference, or None. Indices must be equal, and values equal to rounding, relative to the largest.

    In a tensor of two or more dimensions, a share `flips` of the elements may differ by any amount. `rounding`
    is the least error that is allowed, for values that have passed through a coarser dtype than their own.
    """
    if ours is expected:
        return None
    detail = None
    parts, expected_parts = _parts(ours), _parts(expected)
    if _kind(ours) is not _kind(expected):
        detail = f"{type(ours).__name__} where the original gives {type(expected).__name__}"
    elif isinstance(ours, Tensor):
        detail = _tensor_mismatch(ours, expected, flips, dtypes, rounding)
    elif _is_array(ours) and ours.dtype.kind in "biuf":
        detail = _tensor_mismatch(torch.tensor(ours.copy()), torch.tensor(expected.copy()), flips, dtypes, rounding)
    elif _is_array(ours):
        return mismatch(ours.tolist(), expected.tolist(), flips, dtypes, where, rounding)
    elif parts is None or expected_parts is None:
        close = isinstance(ours, float) and not _tensor_mismatch(
            torch.tensor(ours), torch.tensor(expected), 0, False, rounding
        )
        detail = None if close or ours == expected else f"{ours!r} where the original gives {expected!r}"
    elif len(parts) != len(expected_parts):
        detail = f"{len(parts)} items where the original gives {len(expected_parts)}"
    elif parts.keys() != expected_parts.keys():
        detail = f"keys {list(parts)} where the original gives {list(expected_parts)}"
    else:
        found = (
            mismatch(parts[key], expected_parts[key], flips, dtypes, f"{where}[{key!r}]", rounding) for key in parts
        )
        return next(filter(None, found), None)
    return f"{where}: {detail}" if detail and where else detail


def rounding_of(dtype: torch.dtype) -> float:
    return _ROUNDING.get(dtype, 2 * torch.finfo(dtype).eps)


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


def _kind(value: Any) -> type:
    return Tensor if isinstance(value, Tensor) else type(value)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else getattr(value, "__dict__", None)


def _tensor_mismatch(ours: Tensor, expected: Tensor, flips: float, dtypes: bool, rounding: float) -> str | None:
    if ours.shape != expected.shape:
        return f"shape {list(ours.shape)} where the original gives {list(expected.shape)}"
    if dtypes and ours.dtype != expected.dtype:
        return f"{ours.dtype} where the original gives {expected.dtype}"
    if ours.device != expected.device:
        return f"a tensor on {ours.device} where the original gives one on {expected.device}"
    if torch.equal(ours, expected):
        return None
    allowed = math.ceil(flips * ours.numel()) if ours.dim() > 1 else 0
    if not ours.is_floating_point():
        count = int((ours != expected).sum())
        return f"{count} of {ours.numel()} indices differ" if count > allowed else None
    rounding = max(rounding, rounding_of(ours.dtype))
    ours, expected = ours.detach().double(), expected.detach().double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    wrong = ~torch.isclose(ours, expected, rtol=0, atol=rounding * scale, equal_nan=True)
    if int(wrong.sum()) <= allowed:
        return None
    return f"{int(wrong.sum())} of {ours.numel()} values differ, by up to {(ours - expected)[wrong].abs().max():.3g}"
