"""`accelerate` and its handle."""

import fnmatch
import functools
import importlib
import sys
from collections.abc import Iterable
from types import ModuleType

from torch import nn

from mylib._imports import AfterImport
from mylib._library import build_info
from mylib.compat import clients, extensions
from mylib.compat._log import Log
from mylib.compat._routing import ROUTER
from mylib.compat.patching import _ledger
from mylib.compat.patching._choice import checked_names, is_chosen
from mylib.compat.patching._patches import PATCHES, Patch
from mylib.compat.patching._redirect import Lacking, Unreachable
from mylib.compat.patching._releases import is_an_earlier_release
from mylib.compat.patching._replacement import MISFITS
from mylib.compat.report import _model
from mylib.compat.report._text import text_of

Names = Iterable[str]


class Acceleration:
    """What `accelerate` returns. The switch stays in force until `undo()` or the end of a `with` block.

    A copy of the handle has the report so far, and holds nothing.

    Attributes:
        calls: how often mylib has run in place of each function.
        differences: with `check=True`, the first 1,000 calls whose two results differed.
        corrections: with `check=True`, how often each listed fault of an original was corrected.
    """

    def __init__(
        self,
        model: nn.Module | None,
        check: bool,
        cuda: bool,
        export: bool = False,
        only: Names | None = None,
        skip: Names | None = None,
        strict: bool = False,
    ) -> None:
        log = self._log = Log(check, export, ("cpu", "cuda") if cuda and build_info["cuda"] else ("cpu",), strict)
        log.only = None if only is None else names_in("only", only)
        log.skip = () if skip is None else names_in("skip", skip)
        self.calls, self.differences, self.corrections = log.calls, log.differences, log.corrections
        log.unreached["quantised tensors, and tensors on other devices"] = "they go to the original"
        if "cuda" not in log.devices:
            log.unreached["CUDA tensors"] = "mylib was built without CUDA" if cuda else "pass cuda=True"
        try:
            # A saved TorchScript model calls its kernels without importing it.
            importlib.import_module("torchvision.ops")
        except (ImportError, RuntimeError, OSError) as error:
            log.unreached["torchvision"] = f"it cannot be imported ({error})"
        with _ledger.LOCK:
            ROUTER.serve((*ROUTER.logs, log))
            _IMPORTS.start()
            try:
                loaded = {
                    name: module
                    for name, module in sys.modules.copy().items()
                    if _is_of_a_client(name) and module is not None
                }
                _apply_to_each(loaded, log)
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
        """What ran on mylib and for how long, what was left to the original and why, and any differences."""
        live = self._log in ROUTER.logs
        waiting = [f"{module}, unless a real one is found" for module in extensions.waiting()]
        self._log.provided = extensions.in_use() + waiting
        return text_of(self._log, [name for name in clients.LIBRARIES if live and name not in sys.modules], not live)


def _is_of_a_client(name: str) -> bool:
    return name.partition(".")[0] in clients.LIBRARIES


def _apply_to_each(modules: dict[str, ModuleType], log: Log) -> None:
    """A library has hundreds of modules and a program may switch in a loop, so each pattern is matched once."""
    for library in {name.partition(".")[0] for name in modules}:
        clients.load(library)
    matching = functools.cache(lambda pattern: fnmatch.filter(modules, pattern))
    for patch in list(PATCHES):
        for name in matching(patch.modules) if "*" in patch.modules else modules.keys() & {patch.modules}:
            _apply([patch], modules[name], log)


def _load_every_client() -> None:
    for library in clients.LIBRARIES:
        clients.load(library)


def names_in(option: str, names: Names) -> tuple[str, ...]:
    _load_every_client()
    return checked_names(option, names)


def _apply(patches: Iterable[Patch], module: ModuleType, log: Log) -> None:
    for patch in patches:
        for change in patch.changes(module, log):
            if _ledger.holds(change.place, log) or not is_chosen(change, log):
                continue
            try:
                _ledger.hold(change.place, log, change.install)
            except Unreachable as reason:
                if isinstance(reason, Lacking) and is_an_earlier_release(module.__name__.partition(".")[0]):
                    log.unreached[change.label] = str(reason)
                else:
                    log.add_unreached(change.label, str(reason))
                continue
            log.switched.append(change.label)
            if misfit := MISFITS.get(change.place):
                log.add_unreached(change.label, misfit)


def _switch_model(model: nn.Module, log: Log) -> None:
    _load_every_client()
    for module in _model.source_modules(model):
        _apply([patch for patch in PATCHES if patch.in_models], module, log)
    log.unreached |= _model.unreached_attention(model)


def _switch_imported(module: ModuleType) -> None:
    # Outside the lock, which another thread may want while it imports what the client needs.
    clients.load(module.__name__.partition(".")[0])
    if any(fnmatch.fnmatchcase(module.__name__, patch.modules) for patch in PATCHES):
        with _ledger.LOCK:
            for log in ROUTER.logs:
                _apply_to_each({module.__name__: module}, log)


_IMPORTS = AfterImport(_is_of_a_client, _switch_imported)


def _release(log: Log) -> None:
    with _ledger.LOCK:
        ROUTER.serve(tuple(other for other in ROUTER.logs if other is not log))
        _ledger.release(log)
        if not ROUTER.logs:
            _IMPORTS.stop()


def accelerate(
    model: nn.Module | None = None,
    *,
    check: bool = False,
    cuda: bool = False,
    export: bool = False,
    only: Names | None = None,
    skip: Names | None = None,
    strict: bool = False,
) -> Acceleration:
    """Runs the box, mask and sampling code of torchvision and other libraries on mylib, in the whole process.

    Args:
        model: the report then covers its deformable attention. Attention that was copied from transformers into the
            model's own source is switched too.
        check: also run the original on every call, and warn of and record any difference.
        cuda: also switch CUDA tensors.
        export: let `torch.export` record mylib's operators. What it saves then needs mylib.
        only: switch only these libraries or functions, as in `["torchvision", "non_max_suppression"]`.
        skip: leave these libraries or functions as they are.
        strict: a call that would be left to the original raises `NotSwitchedError`, with the reason.

    Returns:
        A handle with `undo()` and `report()`, which is also a context manager. Dropping it changes nothing.
    """
    if not isinstance(model, nn.Module | None):
        raise TypeError(f"accelerate: model must be an nn.Module or None, got {type(model).__name__}")
    return Acceleration(model, check, cuda, export, only, skip, strict)


def undo_all() -> None:
    """Undoes every call of `accelerate`, those whose handle was dropped included."""
    with _ledger.LOCK:
        for log in reversed(ROUTER.logs):
            _release(log)
