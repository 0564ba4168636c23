"""Decides whether a call runs mylib's replacement or the library's original, and logs the decision.

torch.compile traces `Junction.__call__` and `Junction.leave`.
"""

import time
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Proxy

from mylib import _torch
from mylib._torch import checkpoint_of, constant_under_compile, is_exporting, saved_tensor_hooks
from mylib.compat._log import Difference, Log, count_reason
from mylib.compat._pair import REFUSALS, THREAD, Arguments, Declined, NotSwitchedError, Pair, reason_of
from mylib.compat.checking._check import Check
from mylib.compat.checking._faults import is_refusal, show_fault
from mylib.compat.checking._probe import Probes
from mylib.compat.checking._setting import Kinds, autocast_on, device_of, kinds_in
from mylib.compat.patching import _ledger
from mylib.compat.patching._trust import PLAIN, Trust

__all__ = ["ROUTER", "Difference", "Junction"]  # mylib 0.1.0 pickled `Difference` under this module's name

_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_SEES_CHECKPOINTS = _torch.has("saved_tensor_hooks")


class Router:
    """The union of what the live handles have asked for."""

    def __init__(self) -> None:
        self.on_logged: Callable[[], None] = lambda: None
        self.junctions: weakref.WeakValueDictionary[object, Junction] = weakref.WeakValueDictionary()
        """The last that was installed at each place."""
        self.serve(())

    def serve(self, logs: tuple[Log, ...]) -> None:
        self.logs = logs
        self.devices = tuple(sorted({device for log in logs for device in log.devices}))
        self.export = any(log.export for log in logs)
        self.strict = any(log.strict for log in logs)

    def logs_of(self, place: object) -> list[Log]:
        """Those of the handles that have switched it."""
        return [log for log in self.logs if _ledger.holds(place, log)]


ROUTER = Router()
_junctions: weakref.WeakValueDictionary[str, "Junction"] = weakref.WeakValueDictionary()


def current_checkpoint() -> tuple[Any, bool]:
    """The `torch.utils.checkpoint` that this thread is in, or None, and whether it is being recomputed."""
    hooks = saved_tensor_hooks(True) if _SEES_CHECKPOINTS else None
    return checkpoint_of(hooks[0]) if hooks else (None, False)


class Junction:
    """Called with a function's arguments by name, it runs one side of the pair."""

    def __init__(self, pair: Pair, place: object, trust: Trust | None = None, misfit: str | None = None) -> None:
        """`place` is that of its `Change`. `misfit` is why the pair can never be used."""
        self.pair, self.place, self.trust, self.misfit = pair, place, trust, misfit
        self._key, self._probes = f"{pair.label} {id(self)}", Probes(pair)
        _junctions[self._key] = self

    def start(self) -> None:
        """Each time that it is installed."""
        ROUTER.junctions[self.place] = self
        self._probes.forget_failures()

    def __call__(self, arguments: Arguments) -> Any:
        pair = self.pair
        if pair.export_only and not is_exporting():
            return pair.original(arguments)
        if torch.compiler.is_dynamo_compiling():
            return self._compiled(arguments)
        if THREAD.unswitched:
            return pair.original(arguments)
        logs, (checkpoint, is_recomputed) = ROUTER.logs_of(self.place), current_checkpoint()
        # The two sides save other tensors. So a recomputation takes the side that the forward pass took, whatever
        # has been switched or undone since.
        if not (_ledger.holds(self.place, id(checkpoint)) if is_recomputed else logs):
            return pair.original(arguments)
        kinds = kinds_in(arguments)
        devices = _devices_of_checkpoints.get(checkpoint, ()) if is_recomputed else ROUTER.devices
        reason = self._obstacle(arguments, kinds, devices) or self.objection(kinds, arguments)
        if reason:
            return self.leave(reason, lambda: pair.original(arguments))
        if checkpoint is not None and not is_recomputed:
            _devices_of_checkpoints[checkpoint] = devices
            _ledger.hold_for_the_life_of(checkpoint, self.place)
        return self._run(arguments, logs)

    def leave(self, reason: str, run_original: Callable[[], Any]) -> Any:
        """Leaves a call to the original."""
        if torch.compiler.is_dynamo_compiling():
            if ROUTER.strict:
                raise NotSwitchedError(f"mylib leaves {self.pair.name} to the original: {reason}")
        elif not THREAD.unswitched:
            logs = ROUTER.logs_of(self.place)
            for log in logs:
                count_reason(log.declined, self.pair.name, reason)
            ROUTER.on_logged()
            if any(log.strict for log in logs):
                raise NotSwitchedError(f"mylib leaves {self.pair.name} to the original: {reason}")
        return run_original()

    def objection(self, kinds: Kinds, arguments: Arguments | None = None) -> str | None:
        """That of the rule of trust, or of the probes. No probe runs on code that is not the library's own."""
        if not (reason := self.misfit or (self.trust and self.trust.objection_to_the_code())):
            if self.trust and arguments and (reason := self.trust.objection_to(arguments)):
                return reason
            autocast = autocast_on(device_of(kinds))
            if not self._probes.have_run(kinds, autocast):
                self._probes.run(kinds, autocast)
                return self.objection(kinds, arguments)  # the original may have imported more of its library
            reason = self._probes.objection_to(kinds, autocast)
        for log in ROUTER.logs_of(self.place) if reason else ():
            log.add_unreached(self.pair.label, str(reason))
        return reason or None

    def _run(self, arguments: Arguments, logs: list[Log]) -> Any:
        pair, checking = self.pair, [log for log in logs if log.check]
        check = Check(pair, arguments, checking) if checking else None
        start = time.perf_counter_ns()
        try:
            result = pair.ours(arguments)
        except NotSwitchedError:
            raise
        except REFUSALS as error:
            if pair.is_kernel:
                raise RuntimeError(str(error)) if is_refusal(error) else error from None  # as every kernel in C++ does
            failure: Exception = error
        else:
            elapsed = time.perf_counter_ns() - start
            for log in logs:
                log.calls[pair.name] += 1
                log.nanoseconds[pair.name] += elapsed
            if check is not None:
                check.finish(result, arguments)
            ROUTER.on_logged()
            return result
        try:
            reason = reason_of(failure) if isinstance(failure, Declined) else f"on {reason_of(failure)}"
            result = self.leave(reason, lambda: pair.original(arguments))
            if not is_refusal(failure):  # the original has taken the arguments, so they were not to blame
                show_fault(pair.name, failure)
            return result
        finally:
            del failure  # its traceback holds this frame, and so the tensors

    def _compiled(self, arguments: Arguments) -> Any:
        pair = self.pair
        if not ROUTER.devices:
            return pair.original(arguments)
        kinds = kinds_in(arguments)
        reason = self._obstacle(arguments, kinds, ROUTER.devices) or self._compiled_objection(kinds, arguments)
        if not reason:
            try:
                return pair.ours(arguments)
            except (Declined, RuntimeError, ValueError, TypeError, LookupError):
                reason = "for these arguments, while a model is compiled"
        return self.leave(reason, lambda: pair.original(arguments))

    def _compiled_objection(self, kinds: Kinds, arguments: Arguments) -> str | None:
        """Dynamo guards what it sees being read, so a function that is replaced after the compilation is seen too."""
        reason = _objection(self._key, kinds)
        if self.trust is None:
            return reason
        replaced = _replaced(self.trust.named_functions)
        for name in () if reason else _examined_arguments(self._key):
            if not isinstance(value := arguments.get(name), (*PLAIN, list, tuple, dict)):
                objection, methods, key = _objection_to_class(self._key, name, type(value))
                replaced += _replaced(getattr(_of_classes, key))
                replaced += [
                    method for method in methods if not callable(getattr(value, method)) or method in vars(value)
                ]
                reason = reason or objection
        return reason or (f"{replaced[0]} has been replaced" if replaced else None)

    def _obstacle(self, arguments: Arguments, kinds: Kinds, devices: tuple[str, ...]) -> str | None:
        if not self.pair.is_kernel:
            # What is saved of a model must not come to need mylib, unless that was asked for.
            if torch.jit.is_tracing() or (is_exporting() and not ROUTER.export):
                return "while a model is traced or exported"
            if not torch.compiler.is_dynamo_compiling() and any(isinstance(v, Proxy) for v in arguments.values()):
                return "while a model is traced or exported"
            if self.pair.eager_only and torch.compiler.is_compiling():
                return "while a model is compiled or exported"
        for _, dtype, device in kinds:
            if dtype in _QUANTISED:
                return "for quantised tensors"
            if device.type not in devices:
                return f"for tensors on {device.type}"
        return None


_of_classes = SimpleNamespace()
_devices_of_checkpoints: weakref.WeakKeyDictionary[Any, tuple[str, ...]] = weakref.WeakKeyDictionary()


@constant_under_compile
def _objection(key: str, kinds: Kinds) -> str | None:
    return _junctions[key].objection(kinds)


@constant_under_compile
def _examined_arguments(key: str) -> tuple[str, ...]:
    trust = _junctions[key].trust
    return tuple(trust.on_arguments) if trust else ()


@constant_under_compile
def _objection_to_class(key: str, argument: str, kind: type) -> tuple[str | None, tuple[str, ...], str]:
    """Also the methods that an instance must not hide, and where `_of_classes` has the functions that they reach."""
    trust, place = _junctions[key].trust, f"of_{id(_junctions[key])}_{argument}_{id(kind)}"
    assert trust is not None
    walk = trust.of_class(kind, trust.on_arguments[argument])
    setattr(_of_classes, place, walk.named_functions)
    return walk.objection, tuple(walk.methods), place


def _replaced(functions: list[tuple[Any, str, Any]]) -> list[str]:
    return [name for owner, name, function in functions if getattr(owner, name) is not function]
