"""Decides which side runs a call, and keeps the logs. torch.compile traces through all of it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy

from mylib._torch import constant_under_compile, is_exporting
from mylib.compat._log import Difference, Log, count_reason
from mylib.compat._pair import REFUSALS, THREAD, Arguments, Declined, Pair, reason_of
from mylib.compat.checking import tensors_in
from mylib.compat.checking._check import Check
from mylib.compat.checking._probe import objection_to

__all__ = ["ROUTER", "Difference", "Route"]  # mylib 0.1.0 pickled `Difference` under this module's name


class Router:
    """The union of what the live handles have asked for."""

    def __init__(self) -> None:
        self.on_logged: Callable[[], None] = lambda: None
        self.serve(())

    def serve(self, logs: tuple[Log, ...]) -> None:
        self.logs = logs
        self.devices = tuple(sorted({device for log in logs for device in log.devices}))
        self.export = any(log.export for log in logs)


ROUTER = Router()
_routes: weakref.WeakValueDictionary[str, "Route"] = weakref.WeakValueDictionary()


class Route:
    """Called with a function's arguments by name, it runs one side of the pair."""

    def __init__(self, pair: Pair) -> None:
        self.pair, self._key = pair, f"{pair.label} {id(self)}"
        self._probed = False
        self._objection: str | None = None
        _routes[self._key] = self

    def __call__(self, arguments: Arguments) -> Any:
        pair, compiled = self.pair, torch.compiler.is_dynamo_compiling()
        if (not compiled and THREAD.unswitched) or not ROUTER.devices or (pair.export_only and not is_exporting()):
            return pair.original(arguments)
        reason = self._obstacle(arguments)
        if reason is None and _passes_its_probes(self._key):
            checking = [] if compiled else [log for log in ROUTER.logs if log.check]
            check = Check(pair, arguments, checking) if checking else None
            try:
                result = pair.ours(arguments)
            except REFUSALS as error:
                if pair.is_kernel:
                    raise RuntimeError(str(error)) from None  # as every kernel in C++ does
                if not compiled:
                    reason = reason_of(error) if isinstance(error, Declined) else f"on {reason_of(error)}"
            else:
                if not compiled:
                    for log in ROUTER.logs:
                        log.calls[pair.name] += 1
                    if check is not None:
                        check.finish(result, arguments)
                    ROUTER.on_logged()
                return result
        if not compiled:
            for log in ROUTER.logs if reason else ():
                count_reason(log.declined, pair.name, str(reason))
            ROUTER.on_logged()
        return pair.original(arguments)

    def _obstacle(self, arguments: Arguments) -> str | None:
        if not self.pair.is_kernel:
            # What is saved of a model must not come to need mylib, unless that was asked for.
            if torch.jit.is_tracing() or (is_exporting() and not ROUTER.export):
                return "while a model is traced or exported"
            if not torch.compiler.is_dynamo_compiling() and any(isinstance(v, Proxy) for v in arguments.values()):
                return "while a model is traced or exported"
            if self.pair.eager_only and torch.compiler.is_compiling():
                return "while a model is compiled or exported"
        for tensor in tensors_in(arguments):
            if tensor.is_quantized:
                return "for quantised tensors"
            if tensor.device.type not in ROUTER.devices:
                return f"for tensors on {tensor.device.type}"
        return None

    def passes_its_probes(self) -> bool:
        if not self._probed:
            self._objection, self._probed = objection_to(self.pair), True
        if self._objection:
            for log in ROUTER.logs:
                log.unreached[self.pair.label] = self._objection
        return not self._objection


@constant_under_compile
def _passes_its_probes(key: str) -> bool:
    return _routes[key].passes_its_probes()
