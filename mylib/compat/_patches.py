"""One reversible change to another library."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

Undo = Callable[[], None]


class Unreachable(Exception):
    """The other library lacks something that a patch relies on."""


class Patch(NamedTuple):
    name: str
    """In the report."""
    place: object
    """What it changes. Patches with one place are installed once, and undone when the last holder lets go."""
    install: Callable[[], Undo]


def require_parameters(function: Any, expected: str) -> None:
    if not callable(function):
        raise Unreachable("this version lacks it")
    found = " ".join(inspect.signature(function).parameters)
    if found != expected:
        raise Unreachable(f"this version takes ({found}), expected ({expected})")


def replace_function(module: ModuleType, name: str, parameters: str, replacement: Callable[..., Any]) -> Undo:
    """Makes `module.name(...)` call `replacement(original, ...)`."""
    original: Any = getattr(module, name, None)
    require_parameters(original, parameters)

    def switched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    functools.update_wrapper(switched, original, updated=())
    # TorchScript gets the original: what it compiles outlives `undo`, and may be loaded where mylib is absent.
    switched.__prepare_scriptable__ = lambda: getattr(original, "__original_fn", original)  # type: ignore[attr-defined]
    setattr(module, name, switched)

    def undo() -> None:
        if getattr(module, name) is switched:
            setattr(module, name, original)

    return undo
