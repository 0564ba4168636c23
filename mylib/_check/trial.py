"""Runs one operator on one device, compares the result with a reference, and times it beside other code."""

from __future__ import annotations

import functools
import importlib
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib import ops
from mylib._check.cases import Case
from mylib._torch import tree_leaves, tree_map_only
from mylib.ops._definition import defined_operators, definition_of

CPU = torch.device("cpu")
# As a share of a result's largest value.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_SHARE_OF_PIXELS_THAT_MAY_FLIP = 1e-4
_SECONDS_OF_TIMING, _MOST_TIMED_CALLS = 0.1, 50


class Other(NamedTuple):
    """Another way to get an operator's result. The CPU kernel counts as one when it runs in float64."""

    label: str
    function: Callable[..., Any]


def _from_torchvision(name: str) -> list[Other]:
    try:
        return [Other("torchvision", getattr(importlib.import_module("torchvision.ops"), name))]
    except (ImportError, AttributeError, RuntimeError):  # the last is a torchvision built for another torch
        return []


class Trial:
    def __init__(self, name: str, case: Case) -> None:
        self.name, self.case, self.function = name, case, getattr(ops, name)
        self.on_the_cpu = Other("CPU, float64", self.function)
        tensor_code = [Other("torch", case.in_torch)] if case.in_torch else []
        tensor_code += [Other("definition", definition_of(name))] if name in defined_operators() else []
        plain = [Other("plain code", case.plain)] if case.plain else []
        upstream = _from_torchvision(name)
        self.rival = [*upstream, *tensor_code, self.on_the_cpu][0]
        self.oracle = [*tensor_code, *plain, *(upstream if case.torchvision_is_right else []), self.on_the_cpu][0]

    def fault_on(self, device: torch.device) -> str | None:
        for dtype in _TOLERANCES if self.case.features else [torch.float32]:
            results = self._prepared(lambda *each: self.case.read(self.function(*each)), device, dtype)()
            for position, (got, wanted) in enumerate(zip(results, self._expected, strict=True)):
                if fault := self._difference(got, wanted, _TOLERANCES[dtype]):
                    return f"in {str(dtype).removeprefix('torch.')}, result or gradient {position} {fault}"
        return None

    def milliseconds_on(self, device: torch.device) -> tuple[float, float]:
        place = (CPU, torch.float64) if self.rival is self.on_the_cpu else (device, torch.float32)
        ours, theirs = self._prepared(self.function, device, torch.float32), self._prepared(self.rival.function, *place)
        return _milliseconds(ours, device), _milliseconds(theirs, device)

    @functools.cached_property
    def _expected(self) -> list[Any]:
        return self._prepared(self.oracle.function, CPU, torch.float64)()

    def _prepared(self, function: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> Callable[[], list]:
        """A call that gives the results and then the gradients. Only features are narrowed below float32."""
        arguments, leaves = [], []
        for position, argument in enumerate(self.case.arguments):
            wanted = dtype if position in self.case.features else torch.promote_types(dtype, torch.float32)
            arguments.append(tree_map_only(Tensor, functools.partial(_copy, device=device, dtype=wanted), argument))
            if position in self.case.gradients:
                leaves += [tensor.requires_grad_() for tensor in tree_leaves(arguments[-1])]
        upstream: list[Tensor] = []

        def call() -> list[Any]:
            results = tree_leaves(function(*arguments))
            connected = [result for result in results if isinstance(result, Tensor) and result.requires_grad]
            if not leaves:
                return results
            upstream[:] = upstream or map(_upstream_gradient, connected)
            return [*results, *torch.autograd.grad(connected, leaves, upstream)]

        return call

    def _difference(self, got: Any, wanted: Any, tolerance: float) -> str | None:
        if not isinstance(wanted, Tensor):
            return None if got == wanted else "differs"
        got = got.detach().cpu()
        if got.shape != wanted.shape:
            return f"has shape {list(got.shape)} for {list(wanted.shape)}"
        if not wanted.is_floating_point():
            wrong = int((got != wanted).sum())
            allowed = _SHARE_OF_PIXELS_THAT_MAY_FLIP * wanted.numel() if self.case.is_thresholded else 0
            return f"differs in {wrong} of {wanted.numel()} elements" if wrong > allowed else None
        if wanted.numel() == 0:
            return None
        error, scale = (float(values.abs().max()) for values in (got - wanted.detach(), wanted.detach()))
        return None if error <= tolerance * scale else f"is off by {error:.3g}, in values up to {scale:.3g}"


def _copy(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


def _upstream_gradient(result: Tensor) -> Tensor:
    """Values that depend on the shape alone and are exact in every floating dtype."""
    steps = torch.randint(1, 33, result.shape, generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    return (steps / 16 - 0.75).to(result.device, result.dtype)


def _milliseconds(call: Callable[[], Any], device: torch.device) -> float:
    """The quickest of some calls, each with the wait for its result. The first warms up, unless it is slow."""
    best, deadline = math.inf, time.perf_counter() + _SECONDS_OF_TIMING
    for count in range(_MOST_TIMED_CALLS):
        start = time.perf_counter()
        if start > deadline and (count > 1 or device == CPU):
            break
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        best = min(best, time.perf_counter() - start)
    return 1e3 * best
