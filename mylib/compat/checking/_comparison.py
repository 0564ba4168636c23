"""Runs a replacement and its original, and compares results, gradients and what they wrote into their arguments.

In 16 bits the original is a poor reference: it may refuse such input, or round at every step where mylib computes in
float32. So mylib's values may agree with the original as it was called, or with the original in float32. Their dtypes
are always those of the original as it was called.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib.compat._pair import REFUSALS, Arguments, Pair, Side, run_with, unswitched
from mylib.compat.checking._setting import autocast_on, device_of, kinds_in, under_autocast
from mylib.compat.checking._values import map_tensors, mismatch, rounding_of, tensors_in

HALVES = (torch.float16, torch.bfloat16)


class Verdict(NamedTuple):
    difference: str | None = None
    corrected: str | None = None
    """The listed fault of the original that explains why the two sides differ."""


def _random_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        yield


class Comparison:
    """It is made before the call, and keeps a copy of the arguments. Each further run gets a copy of that.

    Its methods raise the original's error if that refuses the call in every precision.
    """

    def __init__(self, pair: Pair, arguments: Arguments, rounding: float = 0.0) -> None:
        kinds = kinds_in(arguments)
        self._pair, self._device = pair, device_of(kinds)
        self._saved = map_tensors(lambda t: t.detach().clone().requires_grad_(t.requires_grad), arguments)
        self._autocast, self._random_states = autocast_on(self._device), _random_states(self._device)
        halves = [dtype for dtype in (self._autocast, *(kind[1] for kind in kinds)) if dtype in HALVES]
        self._may_widen = bool(halves) and not pair.keeps_halves
        self._rounding = max([rounding, *map(rounding_of, halves)])

    def of_results(self, result: Any, arguments_after: Arguments) -> Verdict:
        dtypes: list[torch.dtype] = []

        def compare(side: Side, widen: bool) -> str | None:
            expected, arguments = self._run(side, widen)
            ours = [tensor.dtype for tensor in tensors_in(result)]
            if not widen:
                dtypes[:] = [tensor.dtype for tensor in tensors_in(expected)]
            elif len(ours) == len(dtypes) and ours != dtypes:
                return f"dtypes {ours} where the original gives {dtypes}"
            differ = functools.partial(mismatch, flips=self._pair.flips, dtypes=not widen, rounding=self._rounding)
            return differ(self._form(result), self._form(expected)) or differ(
                arguments_after, arguments, where="arguments"
            )

        with torch.no_grad(), unswitched():
            return self._verdict(compare)

    def of_gradients(self, index: int, grad: Tensor) -> Verdict:
        """For the gradient `grad` of the result's tensor number `index`."""

        def through(side: Side, widen: bool) -> list[Tensor]:
            leaves = [tensor for tensor in tensors_in(self._saved) if tensor.requires_grad]
            output = tensors_in(self._run(side, widen)[0])[index]
            if not (leaves and output.requires_grad):
                return [torch.zeros_like(leaf) for leaf in leaves]
            with under_autocast(self._device, None):
                return list(torch.autograd.grad(output, leaves, grad.to(output), materialize_grads=True))

        with torch.enable_grad(), unswitched():
            ours = through(self._pair.ours, False)
            return self._verdict(
                lambda side, widen: mismatch(ours, through(side, widen), where="gradients", rounding=self._rounding)
            )

    def _verdict(self, compare: Callable[[Side, bool], str | None]) -> Verdict:
        difference = self._in_either_precision(compare, self._pair.original)
        for fault, applies, reference in self._pair.corrects if difference else ():
            if applies(self._copy(widen=False)):
                if reference is None:
                    return Verdict(corrected=fault)
                if not self._in_either_precision(compare, functools.partial(run_with, reference, self._pair.original)):
                    return Verdict(corrected=fault)
        return Verdict(difference)

    def _in_either_precision(self, compare: Callable[[Side, bool], str | None], side: Side) -> str | None:
        if not self._may_widen:
            return compare(side, False)
        try:
            as_called = compare(side, False)
        except REFUSALS:
            return compare(side, True)
        try:
            return as_called and compare(side, True)
        except REFUSALS:  # `self` may hold 16-bit weights
            return as_called

    def _run(self, side: Side, widen: bool) -> tuple[Any, Arguments]:
        arguments = self._copy(widen)
        with keeping_random_state(self._device), under_autocast(self._device, None if widen else self._autocast):
            torch.set_rng_state(self._random_states[0])
            for state in self._random_states[1:]:
                torch.cuda.set_rng_state(state, self._device)
            return side(arguments), arguments

    def _copy(self, widen: bool) -> Arguments:
        return map_tensors(lambda t: t.float() if widen and t.dtype in HALVES else t.clone(), self._saved)

    def _form(self, result: Any) -> Any:
        compared_as = self._pair.compared_as
        return result if compared_as is None else compared_as(result, self._copy(widen=False))
