"""Times a library's own code with and without `mylib.accelerate`, and the share of it that some stages take."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import mylib
from benchmarks.case import Call, Stage
from mylib.compat.checking import tensors_in

_SETTINGS: dict[str, Callable[[], Any]] = {"reference": contextlib.nullcontext, "mylib": mylib.accelerate}


class StageClock:
    """Adds up the time inside some functions, and inside the backward pass of what they compute."""

    def __init__(self) -> None:
        self.seconds, self._depth, self._started = 0.0, 0, 0.0

    @contextlib.contextmanager
    def watching(self, stages: Sequence[Stage]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name in stages:
                stack.enter_context(patch.object(owner, name, self._timed(getattr(owner, name))))
            yield

    def _enter(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1:
            self._started = time.perf_counter()

    def _leave(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.seconds += time.perf_counter() - self._started

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            seen = {None, *(tensor.grad_fn for tensor in tensors_in((args, kwargs)))}
            self._enter()
            result = function(*args, **kwargs)
            self._leave()
            nodes = [tensor.grad_fn for tensor in tensors_in(result)]
            while nodes:
                if (node := nodes.pop()) is not None and node not in seen and node.next_functions:
                    seen.add(node)
                    node.register_prehook(self._enter)
                    node.register_hook(self._leave)
                    nodes += [earlier for earlier, _ in node.next_functions]
            return result

        return timed


def time_with_and_without(
    call: Call, stages: Sequence[Stage], enough_s: float = 4.0
) -> tuple[dict[str, float], dict[str, float]]:
    """The seconds of each side's fastest call, and the stages' share of it. The sides take turns."""
    best = dict.fromkeys(_SETTINGS, (float("inf"), 0.0))
    end = time.perf_counter() + enough_s
    while time.perf_counter() < end:
        for side, setting in _SETTINGS.items():
            clock = StageClock()
            with setting(), clock.watching(stages):
                start = time.perf_counter()
                call()
                best[side] = min(best[side], (time.perf_counter() - start, clock.seconds))
    shares = {side: inside / seconds for side, (seconds, inside) in best.items()}
    return {side: seconds for side, (seconds, _) in best.items()}, shares if stages else {}
