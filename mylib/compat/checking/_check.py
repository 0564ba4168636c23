"""`check=True`: compares the replacement with the original on the user's own calls, and records what it finds."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mylib._torch import are_transforms_active, is_fake, is_legacy_batched_tensor
from mylib.compat._log import Difference, DifferenceWarning, Log, count_reason
from mylib.compat._pair import REFUSALS, Arguments, Pair, reason_of
from mylib.compat.checking._comparison import Comparison
from mylib.compat.checking._values import tensors_in


def _has_plain_values(tensor: Tensor) -> bool:
    return not (are_transforms_active() or is_fake(tensor) or is_legacy_batched_tensor(tensor))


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
            self._skip("arguments that may hang or crash the original")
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
            detail, corrected = compare(*args)
        except REFUSALS as error:
            self._skip(f"which the original refuses ({reason_of(error)})")
            return False
        difference = Difference(name, self._shapes, detail) if detail else None
        for log in self._logs:
            log.add_comparison(difference)
            if corrected:
                count_reason(log.corrections, name, corrected)
        if difference:
            warnings.warn(f"mylib differs: {difference}", DifferenceWarning, stacklevel=2)
        return not (difference or corrected)
