"""Decides which side runs a call and, for `check=True`, compares the two."""

import dataclasses
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_MAX_RECORDED = 1000
_HALVES = (torch.float16, torch.bfloat16)


class Difference(NamedTuple):
    """A call for which mylib and the original gave different results."""

    function: str
    shapes: list[list[int]]
    detail: str

    def __str__(self) -> str:
        return f"{self.function} on shapes {self.shapes}: {self.detail}"


class DifferenceWarning(UserWarning):
    """Issued under `accelerate(check=True)` for each `Difference`."""


@dataclasses.dataclass
class Log:
    check: bool
    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    differences: list[Difference] = dataclasses.field(default_factory=list)
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    compared: int = 0
    difference_count: int = 0


class _Reference(threading.local):
    running = False  # while it is, nothing is switched on this thread


_reference = _Reference()


def is_recorded() -> bool:
    """Whether a model is being traced or exported. What is saved of it must not come to need mylib."""
    # Inside torch.compile, older releases say `is_exporting()` whatever the flag behind it says.
    exporting = torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
    return torch.jit.is_tracing() or exporting


class Router:
    """The union of what the live handles have asked for."""

    def __init__(self) -> None:
        self.logs: tuple[Log, ...] = ()
        self.devices: tuple[str, ...] = ()

    def takes(self, tensor: Tensor) -> bool:
        """Whether mylib should run a call on `tensor`."""
        if tensor.device.type not in self.devices or tensor.is_quantized:
            return False
        return torch.compiler.is_compiling() or not _reference.running

    def run(
        self,
        name: str,
        ours: Callable[..., Any],
        original: Callable[..., Any],
        args: Sequence[Any],
        is_safe: Callable[..., bool] | None = None,
    ) -> Any:
        """`ours(*args)`. Under a check, `original(*args)` runs too, unless `is_safe(*args)` says that it may crash."""
        result = ours(*args)
        if torch.compiler.is_compiling():
            return result
        checking = []
        for log in self.logs:
            log.calls[name] += 1
            if log.check:
                checking.append(log)
        if checking:
            check = _Check(name, checking, args)
            if is_safe is None or is_safe(*args):
                check.results(result, original)
                if isinstance(result, Tensor) and result.requires_grad:
                    result.register_hook(lambda grad: check.gradients(grad, ours, original))
            else:
                check.skip("coordinates that may crash the original")
        return result


ROUTER = Router()


class _Check:
    def __init__(self, name: str, logs: list[Log], args: Sequence[Any]) -> None:
        self._name, self._logs, self._args = name, logs, args

    def results(self, result: Any, original: Callable[..., Any]) -> None:
        with torch.no_grad():
            self._compare(self._name, result, lambda: original(*_widened(self._args)))

    def gradients(self, grad: Tensor | None, ours: Callable[..., Any], original: Callable[..., Any]) -> None:
        def through(function: Callable[..., Any], args: Any) -> Any:
            args = tree_map_only(Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), args)
            with torch.enable_grad():
                output = function(*args)
            leaves = [t for t in tree_leaves(args) if isinstance(t, Tensor) and t.requires_grad]
            return torch.autograd.grad(output, leaves, grad.to(output.dtype), materialize_grads=True)  # type: ignore[union-attr]

        if grad is not None:
            with torch.enable_grad():
                wide = _widened(self._args)
            self._compare(f"{self._name} backward", through(ours, self._args), lambda: through(original, wide))

    def skip(self, reason: str) -> None:
        for log in self._logs:
            log.skipped[f"{self._name}, {reason}"] += 1

    def _compare(self, name: str, result: Any, run_original: Callable[[], Any]) -> None:
        _reference.running = True
        try:
            expected = run_original()
        except (RuntimeError, ValueError, TypeError) as error:
            self.skip(f"which the original refuses ({str(error).partition(chr(10))[0]})")
            return
        finally:
            _reference.running = False
        detail = next(filter(None, map(_mismatch, tree_leaves(result), tree_leaves(expected))), None)
        shapes = [list(t.shape) for t in tree_leaves(self._args) if isinstance(t, Tensor)]
        for log in self._logs:
            log.compared += 1
            log.difference_count += detail is not None
            if detail and len(log.differences) < _MAX_RECORDED:
                log.differences.append(Difference(name, shapes, detail))
        if detail:
            warnings.warn(f"mylib differs: {Difference(name, shapes, detail)}", DifferenceWarning, stacklevel=2)


def _widened(args: Any) -> Any:
    """The originals refuse half precision, or sum in it."""
    return tree_map_only(Tensor, lambda t: t.float() if t.dtype in _HALVES else t, args)


def _mismatch(ours: Tensor, expected: Tensor) -> str | None:
    """Indices must be equal, and values equal to rounding, relative to the largest."""
    if ours.shape != expected.shape:
        return f"shape {list(ours.shape)} where the original gives {list(expected.shape)}"
    if not ours.is_floating_point():
        count = int((ours != expected).sum())
        return f"{count} of {ours.numel()} indices differ" if count else None
    if not ours.numel():
        return None
    rounding = {torch.float64: 1e-10, torch.float32: 1e-4}.get(ours.dtype, 2 * torch.finfo(ours.dtype).eps)
    ours, expected = ours.detach().double(), expected.detach().double()
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    wrong = ~torch.isclose(ours, expected, rtol=0, atol=rounding * scale, equal_nan=True)
    if not wrong.any():
        return None
    return f"{int(wrong.sum())} of {ours.numel()} values differ, by up to {(ours - expected)[wrong].abs().max():.3g}"
