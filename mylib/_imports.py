"""Runs code just after other modules are imported. It needs only the standard library."""

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` with the module: now if it is loaded, and otherwise as soon as something imports it."""

    def act_once(module: ModuleType) -> None:
        hook.stop()
        action(module)

    if sys.modules.get(name) is not None:
        action(sys.modules[name])
    else:
        hook = AfterImport(lambda found: found == name, act_once)
        hook.start()


class _Nesting(threading.local):
    finding = False
    depth = 0


class AfterImport:
    """Once started, calls `callback(module)` for each module that is imported under a name that `wants` accepts.

    The usual machinery finds and loads it. With `outermost`, modules that another wanted module imports are left out.
    """

    def __init__(
        self, wants: Callable[[str], bool], callback: Callable[[ModuleType], None], outermost: bool = False
    ) -> None:
        self._wants, self._callback, self._outermost, self._nesting = wants, callback, outermost, _Nesting()

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        # A new list, since an import on another thread may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._nesting.finding or not self._wants(name):
            return None
        self._nesting.finding = True  # other finders may ask all the rest too
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._nesting.finding = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, loader: Any, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = loader
        self._nesting.depth += 1
        try:
            loader.exec_module(module)
        finally:
            self._nesting.depth -= 1
        if not (self._outermost and self._nesting.depth):
            self._callback(module)


class _Loader:
    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader, self._execute = loader, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._execute(self._loader, module)
