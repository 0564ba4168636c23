"""`accelerate` and its handle."""

import fnmatch
import importlib
import sys
import threading
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

from torch import nn

from mylib._imports import AfterImport
from mylib._library import build_info
from mylib.compat import clients, extensions
from mylib.compat._log import Log
from mylib.compat._routing import ROUTER
from mylib.compat.patching._patches import PATCHES, Patch
from mylib.compat.patching._redirect import Undo, Unreachable
from mylib.compat.report import _model


class _Installed(NamedTuple):
    undo: Undo
    holders: set[Log]


_lock = threading.RLock()
_installed: dict[object, _Installed] = {}


class Acceleration:
    """What `accelerate` returns. The switch stays in force until `undo()` or the end of a `with` block.

    A copy of the handle has the report so far, and holds nothing.

    Attributes:
        calls: how often mylib has run in place of each function.
        differences: with `check=True`, the first 1,000 calls whose two results differed.
    """

    def __init__(self, model: nn.Module | None, check: bool, cuda: bool, export: bool = False) -> None:
        log = self._log = Log(check, export, ("cpu", "cuda") if cuda and build_info["cuda"] else ("cpu",))
        self.calls, self.differences = log.calls, log.differences
        log.unreached["quantised tensors, and tensors on other devices"] = "they go to the original"
        if "cuda" not in log.devices:
            log.unreached["CUDA tensors"] = "mylib was built without CUDA" if cuda else "pass cuda=True"
        try:
            # A saved TorchScript model calls its kernels without importing it.
            importlib.import_module("torchvision.ops")
        except (ImportError, RuntimeError, OSError) as error:
            log.unreached["torchvision"] = f"it cannot be imported ({error})"
        with _lock:
            ROUTER.serve((*ROUTER.logs, log))
            _IMPORTS.start()
            try:
                for name, module in list(sys.modules.items()):
                    if _is_of_a_client(name) and module is not None:
                        _apply(_patches_for(name), module, log)
                if model is not None:
                    _switch_model(model, log)
            except BaseException:
                self.undo()
                raise

    def undo(self) -> None:
        """Gives back what this call switched, except what another call of `accelerate` still holds."""
        _release(self._log)

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def report(self) -> str:
        """What is switched, what is out of reach, which calls the original ran, and any differences."""
        live = self._log in ROUTER.logs
        waiting = [f"{module}, unless a real one is found" for module in extensions.waiting()]
        self._log.provided = extensions.standing_in() + waiting
        return self._log.report([name for name in clients.LIBRARIES if live and name not in sys.modules], not live)


def _is_of_a_client(name: str) -> bool:
    return name.partition(".")[0] in clients.LIBRARIES


def _patches_for(name: str) -> list[Patch]:
    clients.load(name.partition(".")[0])
    return [patch for patch in PATCHES if fnmatch.fnmatchcase(name, patch.modules)]


def _apply(patches: Iterable[Patch], module: ModuleType, log: Log) -> None:
    for patch in patches:
        for change in patch.changes(module, log):
            try:
                if change.place not in _installed:
                    _installed[change.place] = _Installed(change.install(), set())
            except Unreachable as reason:
                log.unreached[change.label] = str(reason)
                continue
            if log not in _installed[change.place].holders:
                _installed[change.place].holders.add(log)
                log.switched.append(change.label)


def _switch_model(model: nn.Module, log: Log) -> None:
    for library in clients.LIBRARIES:
        clients.load(library)
    for module in _model.source_modules(model):
        _apply([patch for patch in PATCHES if patch.in_models], module, log)
    log.unreached |= _model.unreached_attention(model)


def _switch_imported(module: ModuleType) -> None:
    if patches := _patches_for(module.__name__):
        with _lock:
            for log in ROUTER.logs:
                _apply(patches, module, log)


_IMPORTS = AfterImport(_is_of_a_client, _switch_imported)


def _release(log: Log) -> None:
    with _lock:
        ROUTER.serve(tuple(other for other in ROUTER.logs if other is not log))
        for place, installed in reversed(list(_installed.items())):
            installed.holders.discard(log)
            if not installed.holders:
                _installed.pop(place).undo()
        if not ROUTER.logs:
            _IMPORTS.stop()


def accelerate(
    model: nn.Module | None = None, *, check: bool = False, cuda: bool = False, export: bool = False
) -> Acceleration:
    """Runs the box, mask and sampling code of torchvision and other libraries on mylib, in the whole process.

    Args:
        model: the report then covers its deformable attention. Attention that was copied from transformers into the
            model's own source is switched too.
        check: also run the original on every call, and warn of and record any difference.
        cuda: also switch CUDA tensors.
        export: let `torch.export` record mylib's operators. What it saves then needs mylib.

    Returns:
        A handle with `undo()` and `report()`, which is also a context manager. Dropping it changes nothing.
    """
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"accelerate: model must be an nn.Module or None, got {type(model).__name__}")
    return Acceleration(model, check, cuda, export)


def undo_all() -> None:
    """Undoes every call of `accelerate`, those whose handle was dropped included."""
    with _lock:
        for log in reversed(ROUTER.logs):
            _release(log)
