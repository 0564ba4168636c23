"""The Python values of a step that its trace has built in, so that a change of one leads to a new trace."""

import itertools
from collections.abc import Mapping
from numbers import Number
from typing import Any

from torch import Tensor, nn

from .._torch import MODULE_HOOKS, RNN_WEIGHT_CACHES

Place = tuple[str, str]  # the path of a submodule, and the name of its attribute

_BOOKKEEPING = frozenset({*vars(nn.Module()), *RNN_WEIGHT_CACHES, "_graphs", "_counters"} - {"training", *MODULE_HOOKS})

# This runs on every call, so it does not go through a whole vocabulary or all that an object refers to.
_DEPTH, _ITEMS = 3, 256


def settings_of(step: nn.Module, ignored: set[Place]) -> frozenset[tuple[Place, Any]]:
    """The submodules, and their hooks and attributes such as ``training`` and ``p``."""
    settings: list[tuple[Place, Any]] = []
    for path, module in step.named_modules():
        settings.append(((path, ""), module))
        for name, value in vars(module).items():
            if name in _BOOKKEEPING or (name in MODULE_HOOKS and not value) or (path, name) in ignored:
                continue
            if not isinstance(value, Tensor):  # a tensor is an argument of the trace
                settings.append(((path, name), _frozen(value, _DEPTH)))
    return frozenset(settings)


def _frozen(value: Any, depth: int) -> Any:
    """Something hashable that changes when ``value`` does."""
    if value is None or isinstance(value, int | float | str | Number):
        return value
    if isinstance(value, Tensor) or not depth:
        return id(value)
    if isinstance(value, Mapping):
        return len(value), *((key, _frozen(item, depth - 1)) for key, item in itertools.islice(value.items(), _ITEMS))
    if isinstance(value, tuple | list | set):
        return len(value), *(_frozen(item, depth - 1) for item in itertools.islice(value, _ITEMS))
    if callable(value) and value.__hash__ is not None:
        return value
    if hasattr(value, "__array__") and hasattr(value, "flat"):
        return value.shape, value.flat[:_ITEMS].tobytes()
    # Perhaps a configuration. Private attributes are left out, as they are often caches.
    fields = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
    return _frozen(fields, depth) if fields else value if value.__hash__ is not None else id(value)
