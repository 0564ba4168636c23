"""Tries a replacement against the installed release of its library, on tiny seeded inputs, before its first use."""

import threading

import torch
from torch import Tensor

from mylib.compat._pair import REFUSALS, Arguments, Declined, Pair, reason_of, unswitched
from mylib.compat.checking._comparison import Comparison, keeping_random_state
from mylib.compat.checking._setting import Kinds, converted, device_of, under_autocast
from mylib.compat.checking._values import rounding_of, tensors_in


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


class Probes:
    """Those of one pair, with their outcomes. They run in float32 first, where a small change of a formula shows."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._outcomes: dict[tuple[Kinds, torch.dtype | None], str | None] = {}
        self._in_float32: dict[torch.device, str | None] = {}

    def have_run(self, kinds: Kinds, autocast: torch.dtype | None) -> bool:
        return self._pair.probes is None or (kinds, autocast) in self._outcomes

    def objection_to(self, kinds: Kinds, autocast: torch.dtype | None) -> str | None:
        """Why mylib's side must not be used for such a call, or None. Ask once they have run."""
        return self._outcomes.get((kinds, autocast))

    def run(self, kinds: Kinds, autocast: torch.dtype | None) -> None:
        """A new thread is outside the caller's autocast, grad mode, fake mode, profiler and checkpoint."""
        thread = threading.Thread(target=self._find_out, args=(kinds, autocast), name="mylib probe")
        thread.start()
        thread.join()
        self._outcomes.setdefault((kinds, autocast), "a probe did not finish")

    def forget_failures(self) -> None:
        """Successes outlive `undo`, so that switching in a loop stays cheap."""
        if any(self._outcomes.values()):
            self._outcomes, self._in_float32 = {}, {}

    def _find_out(self, kinds: Kinds, autocast: torch.dtype | None) -> None:
        device = device_of(kinds)
        if device not in self._in_float32:
            self._in_float32[device] = self._try(kinds, None, cast=False)
        outcome = self._in_float32[device]
        if not outcome and (autocast or any(dtype not in (torch.float32, torch.int64) for _, dtype, _ in kinds)):
            outcome = self._try(kinds, autocast, cast=True)
            dtypes = ", ".join(sorted({str(dtype).removeprefix("torch.") for _, dtype, _ in kinds}))
            outcome = outcome and f"for {dtypes}{' under autocast' if autocast else ''}, {outcome}"
        self._outcomes[kinds, autocast] = outcome

    def _try(self, kinds: Kinds, autocast: torch.dtype | None, cast: bool) -> str | None:
        """Either side may refuse the dtypes of the user's call. It will then refuse that call too."""
        assert self._pair.probes is not None
        device, agreed, declined = device_of(kinds), cast, "there is no probe for this version"
        passed_over = REFUSALS if cast else (Declined,)
        try:
            with unswitched(), keeping_random_state(device):
                for arguments in self._pair.probes(Sample(device)):
                    try:
                        with under_autocast(device, autocast):
                            difference = self._compare(converted(arguments, kinds, cast))
                    except passed_over as reason:
                        declined = str(reason)
                        continue
                    if difference:
                        return f"this version gives other results on a probe ({difference})"
                    agreed = True
        except Exception as error:  # whatever a release does with the probe, the user's call must go on
            return f"a probe fails with this version ({reason_of(error)})"
        return None if agreed else declined

    def _compare(self, arguments: Arguments) -> str | None:
        comparison = Comparison(self._pair, arguments, rounding_of(torch.float32))
        result = self._pair.ours(arguments)
        verdict = comparison.of_results(result, arguments)
        for index, tensor in enumerate(tensors_in(result)):
            if not any(verdict) and tensor.requires_grad:
                verdict = comparison.of_gradients(index, Sample().randn(*tensor.shape))
        return verdict.difference
