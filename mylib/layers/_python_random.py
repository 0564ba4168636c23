"""Notices draws from Python's and numpy's generators, which a trace would repeat forever."""

import contextlib
import gc
import logging
import pickle
import random
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from unittest import mock

from torch import Tensor, fx, nn

# The search for generators stops at these, which lead to much of the process and to none that a model uses.
_DEAD_ENDS = (Tensor, fx.Graph, logging.Logger, ModuleType, FrameType)
_KNOWN_LIBRARIES = {"torch", "numpy", "sympy", "mylib", *sys.stdlib_module_names}


class PythonRandomError(Exception):
    """Traced code drew such a number, so it must run as Python instead. The generators are as they were before."""


@contextlib.contextmanager
def refusing_python_draws(module: nn.Module) -> Iterator[None]:
    generators = _generators(module)
    before = [_state(generator) for generator in generators]
    # SystemRandom and each new, unseeded generator of numpy read the system's entropy through this name.
    with mock.patch.object(random, "_urandom", wraps=vars(random)["_urandom"]) as entropy:
        yield
    used = [(g, old) for g, old in zip(generators, before, strict=True) if pickle.dumps(_state(g)) != pickle.dumps(old)]
    for generator, state in used:
        _restore(generator, state)
    if used or entropy.called:
        raise PythonRandomError


def _generators(module: nn.Module) -> list[Any]:
    """The default ones, and those that the module's attributes or code lead to."""
    kinds: tuple[type, ...] = (random.Random,)
    pending: list[Any] = [module, random.random]
    if "numpy" in sys.modules:
        import numpy as np

        kinds += (np.random.RandomState, np.random.BitGenerator)
        pending.append(np.random.get_state)
    seen: dict[int, Any] = {}
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            pending += () if issubclass(type(value), kinds) else _referents(value)
    found = [value for value in seen.values() if issubclass(type(value), kinds)]
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]


def _referents(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, _DEAD_ENDS):
        return []
    if issubclass(kind, type):
        return [] if _is_of_a_known_library(value) else [*vars(value).values(), *value.__bases__]
    if kind is FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__]
        return held if _is_of_a_known_library(value) else held + _named_in(value.__code__, value.__globals__)
    return gc.get_referents(value)


def _is_of_a_known_library(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _KNOWN_LIBRARIES


def _named_in(code: CodeType, scope: dict[str, Any]) -> list[Any]:
    """The globals that the code names, and the attributes that it may read from those that are modules."""
    scopes, found = [scope], []
    for names in scopes:
        for value in (names[name] for name in code.co_names if name in names):
            if not issubclass(type(value), ModuleType):
                found.append(value)
            elif not any(vars(value) is other for other in scopes):
                scopes.append(vars(value))
    return found + [
        value for inner in code.co_consts if isinstance(inner, CodeType) for value in _named_in(inner, scope)
    ]


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    return generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.state = state
