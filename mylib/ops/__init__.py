"""The operators, as functions and as modules."""

import importlib
import pkgutil
from typing import Any

from mylib import _library  # noqa: F401  (the operators must exist before their rules are registered)

__all__: list[str] = []

for _found in pkgutil.iter_modules(__path__):
    _module = importlib.import_module(f"{__name__}.{_found.name}")
    for _name in getattr(_module, "__all__", ()):
        globals()[_name] = getattr(_module, _name)
        __all__.append(_name)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
