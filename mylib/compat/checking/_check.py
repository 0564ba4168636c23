"""Runs both sides of a call and compares results, gradients and what they wrote into their arguments."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mylib._torch import are_transforms_active, is_fake, is_legacy_batched_tensor
from mylib.compat._log import Difference, DifferenceWarning, Log, count_reason
from mylib.compat._pair import REFUSALS, Arguments, Pair, Side, reason_of, unswitched
from mylib.compat.checking._values import map_tensors, mismatch, tensors_in

_HALVES = (torch.float16, torch.bfloat16)


def _has_plain_values(tensor: Tensor) -> bool:
    return not (are_transforms_active() or is_fake(tensor) or is_legacy_batched_tensor(tensor))


class Comparison:
    """It is made before the call, and keeps a copy of the arguments. Each further run gets a copy of that."""

    def __init__(self, pair: Pair, arguments: Arguments) -> None:
        self._pair = pair
        self._saved = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), arguments)
        self._has_halves = any(tensor.dtype in _HALVES for tensor in tensors_in(arguments))

    def of_results(self, result: Any, arguments_after: Arguments) -> str | None:
        with torch.no_grad(), unswitched():
            arguments = self._copy(self._saved, widen=not self._pair.keeps_halves)
            expected = self._pair.original(arguments)
            return self._mismatch(result, expected) or self._mismatch(arguments_after, arguments, "arguments")

    def of_gradients(self, index: int, grad: Tensor) -> str | None:
        """For the gradient `grad` of the result's tensor number `index`."""

        def through(side: Side, widen: bool) -> list[Tensor]:
            leaves = [tensor for tensor in tensors_in(self._saved) if tensor.requires_grad]
            output = tensors_in(side(self._copy(self._saved, widen)))[index]
            if not (leaves and output.requires_grad):
                return [torch.zeros_like(leaf) for leaf in leaves]
            return list(torch.autograd.grad(output, leaves, grad.to(output.dtype), materialize_grads=True))

        with torch.enable_grad(), unswitched():
            return mismatch(through(self._pair.ours, False), through(self._pair.original, True), where="gradients")

    def _mismatch(self, ours: Any, expected: Any, where: str = "") -> str | None:
        return mismatch(ours, expected, self._pair.flips, not self._has_halves, where)

    @staticmethod
    def _copy(arguments: Arguments, widen: bool) -> Arguments:
        """The originals refuse half precision, or sum in it."""
        return map_tensors(lambda t: t.float() if widen and t.dtype in _HALVES else t.clone(), arguments)


class Check:
    """`check=True` for one call. It is made before mylib's side runs."""

    def __init__(self, pair: Pair, arguments: Arguments, logs: Sequence[Log]) -> None:
        self._pair, self._logs, tensors = pair, logs, tensors_in(arguments)
        self._shapes = [list(tensor.shape) for tensor in tensors]
        self._comparison = Comparison(pair, arguments) if all(map(_has_plain_values, tensors)) else None

    def finish(self, result: Any, arguments: Arguments) -> None:
        if self._comparison is None:
            self._skip("tensors that are fake, or inside a torch.func transform")
        elif self._pair.is_safe is not None and not self._pair.is_safe(arguments):
            self._skip("coordinates that may crash the original")
        elif self._record(self._pair.name, self._comparison.of_results, result, arguments):
            for index, tensor in enumerate(tensors_in(result)):
                if tensor.grad_fn is not None:
                    tensor.register_hook(functools.partial(self._on_gradient, self._comparison, index))

    def _on_gradient(self, comparison: Comparison, index: int, grad: Tensor | None) -> None:
        if grad is not None and _has_plain_values(grad):
            self._record(f"{self._pair.name} backward", comparison.of_gradients, index, grad)

    def _skip(self, reason: str) -> None:
        for log in self._logs:
            count_reason(log.skipped, self._pair.name, reason)

    def _record(self, name: str, compare: Any, *args: Any) -> bool:
        """Whether the two sides were compared and agree."""
        try:
            detail = compare(*args)
        except REFUSALS as error:
            self._skip(f"which the original refuses ({reason_of(error)})")
            return False
        difference = Difference(name, self._shapes, detail) if detail else None
        for log in self._logs:
            log.add_comparison(difference)
        if difference:
            warnings.warn(f"mylib differs: {difference}", DifferenceWarning, stacklevel=2)
        return not difference
