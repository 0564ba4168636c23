"""Switches a Python function in place, by giving it other code.

The function stays the same object. So the switch reaches it wherever it is held: under a name bound by `from x import
f`, in a staticmethod, on an instance. Pickles name it as before, and nothing is left behind when its code is given
back. `inspect` and TorchScript follow `__wrapped__` to the original source.
"""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from mylib._torch import forget_parameters

Undo = Callable[[], None]
Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_HANDLER = "_mylib_handler"


class Unreachable(Exception):
    """The other library differs from what a patch relies on."""


class Lacking(Unreachable):
    """The other library does not have what a patch would change."""


def copy_of(function: FunctionType) -> FunctionType:
    """A function that keeps today's code."""
    duplicate = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(duplicate, name, getattr(function, name))
    vars(duplicate).update(vars(function))
    return duplicate


def is_redirected(function: object) -> bool:
    return isinstance(function, FunctionType) and _HANDLER in function.__code__.co_varnames


class Redirect:
    """While it is installed, `function(*args, **kwargs)` calls `handler(args, kwargs)`.

    It puts the same objects in place each time, so that code which was compiled under it stays valid.
    """

    def __init__(self, function: FunctionType, original: FunctionType, handler: Handler) -> None:
        """`original` is `copy_of(function)`."""
        old = original.__code__
        self._function, self._original = function, original
        self._code = _forwarding_code(old.co_freevars).replace(
            co_name=old.co_name, co_filename=old.co_filename, co_firstlineno=old.co_firstlineno
        )
        self._added = {"__wrapped__": original, "__signature__": inspect.signature(original)}
        self._keywords = {**(original.__kwdefaults__ or {}), _HANDLER: handler}

    def still_fits(self) -> bool:
        """Whether the function, which is not redirected now, is as it was."""
        names = "__code__", "__defaults__", "__kwdefaults__"
        return all(getattr(self._function, name) is getattr(self._original, name) for name in names)

    def install(self) -> Undo:
        vars(self._function).update(self._added)
        self._function.__kwdefaults__ = self._keywords
        self._function.__code__ = self._code
        forget_parameters(self._function)
        return self._undo

    def _undo(self) -> None:
        function, original = self._function, self._original
        if function.__code__ is self._code:
            function.__code__ = original.__code__
        if function.__kwdefaults__ is self._keywords:
            function.__kwdefaults__ = original.__kwdefaults__
        forget_parameters(function)
        for name in self._added:
            vars(function).pop(name, None)
            if name in vars(original):
                vars(function)[name] = vars(original)[name]


@functools.cache
def _forwarding_code(free_names: tuple[str, ...]) -> CodeType:
    """A function's closure cannot be changed, so its new code must have the same free variables."""
    names = ", ".join(free_names)
    source = (
        f"def enclosing({names}):\n"
        f"    def forward(*_args, {_HANDLER}, **_kwargs): {f'nonlocal {names};' if names else ''}"
        f" return {_HANDLER}(_args, _kwargs)\n"
        "    return forward\n"
    )
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace["enclosing"](*free_names).__code__
