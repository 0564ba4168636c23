"""Tries a replacement against the installed release of its library, on tiny seeded inputs, before its first use."""

import operator
import threading

import torch
from torch import Tensor

from mylib.compat._pair import Declined, Pair, reason_of, unswitched
from mylib.compat.checking._check import Comparison
from mylib.compat.checking._values import tensors_in


class Sample:
    """Seeded float32 and int64 inputs, from a generator of its own. They are made on the CPU."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        """Where the probe will run."""
        self._generator = torch.Generator().manual_seed(0)

    def rand(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32)

    def randint(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator)

    def boxes(self, count: int, side: float = 20.0) -> Tensor:
        """(x1, y1, x2, y2) within a square of that side. Many overlap."""
        corners = side / 2 * self.rand(count, 2)
        return torch.cat([corners, corners + side * (0.2 + 0.3 * self.rand(count, 2))], 1)


# Outcomes outlive `undo`, so that switching in a loop stays cheap.
_outcomes: dict[str, tuple[tuple[object, ...], str | None]] = {}


def objection_to(pair: Pair) -> str | None:
    """Why mylib's side must not be used, or None."""
    if pair.probes is None:
        return None
    now, (before, outcome) = pair.surroundings(), _outcomes.get(pair.label, ((), None))
    if not before or len(before) != len(now) or not all(map(operator.is_, before, now)):
        # A new thread is outside the caller's autocast, grad mode, fake mode, profiler and checkpoint.
        found: list[str | None] = []
        thread = threading.Thread(target=lambda: found.append(_probe(pair)), name="mylib probe")
        thread.start()
        thread.join()
        outcome = found[0]
        _outcomes[pair.label] = now, outcome
    return outcome


def _probe(pair: Pair) -> str | None:
    assert pair.probes is not None
    agreed, declined = 0, "there is no probe for this version"
    try:
        with unswitched():
            for arguments in pair.probes():
                comparison = Comparison(pair, arguments)
                try:
                    result = pair.ours(arguments)
                except Declined as reason:
                    declined = str(reason)
                    continue
                detail = comparison.of_results(result, arguments)
                for index, tensor in enumerate(tensors_in(result)):
                    if not detail and tensor.requires_grad:
                        detail = comparison.of_gradients(index, Sample().randn(*tensor.shape))
                if detail:
                    return f"this version gives other results on a probe ({detail})"
                agreed += 1
    except Exception as error:  # whatever a release does with the probe, the user's call must go on
        return f"a probe fails with this version ({reason_of(error)})"
    return None if agreed else declined
