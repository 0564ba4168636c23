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
from mylib.compat._pair import Arguments

Undo = Callable[[], None]
Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_HANDLER = "_mylib_handler"


class Unreachable(Exception):
    """The other library lacks something that a patch relies on."""


def copy_of(function: FunctionType) -> FunctionType:
    """A function that keeps today's code."""
    duplicate = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in (*functools.WRAPPER_ASSIGNMENTS, "__kwdefaults__"):
        setattr(duplicate, name, getattr(function, name))
    vars(duplicate).update(vars(function))
    return duplicate


def globals_used_by(function: FunctionType) -> list[object]:
    """Those that it names, and those that the functions of its module which it calls name."""
    plain = inspect.unwrap(function)
    if not isinstance(plain, FunctionType):
        return []
    used, codes = {}, [plain.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in code.co_names:
            if name in plain.__globals__ and name not in used:
                value = used[name] = plain.__globals__[name]
                called = inspect.unwrap(value) if isinstance(value, FunctionType) else None
                if isinstance(called, FunctionType) and called.__globals__ is plain.__globals__:
                    codes.append(called.__code__)
    return list(used.values())


def is_redirected(function: object) -> bool:
    return isinstance(function, FunctionType) and _HANDLER in (function.__kwdefaults__ or ())


def redirect(function: FunctionType, original: FunctionType, handler: Handler) -> Undo:
    """Makes `function(*args, **kwargs)` call `handler(args, kwargs)`. `original` is `copy_of(function)`."""
    old = original.__code__
    code = _forwarding_code(old.co_freevars).replace(
        co_name=old.co_name, co_filename=old.co_filename, co_firstlineno=old.co_firstlineno
    )
    added = {"__wrapped__": original, "__signature__": inspect.signature(original)}
    vars(function).update(added)
    function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), _HANDLER: handler}
    function.__code__ = code
    forget_parameters(function)

    def undo() -> None:
        if function.__code__ is code:
            function.__code__ = old
        function.__kwdefaults__ = original.__kwdefaults__
        forget_parameters(function)
        for name in added:
            vars(function).pop(name, None)
            if name in vars(original):
                vars(function)[name] = vars(original)[name]

    return undo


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


class Parameters:
    """A function's signature. `inspect` would bind a call several times slower, and torch.compile cannot trace it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.all = list(inspect.signature(function).parameters.values())
        named = [p for p in self.all if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.names = tuple(p.name for p in named)
        self.positional = tuple(p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD)
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in self.all)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Every argument by name, or None if the call is not a valid one."""
        arguments = {**self.defaults, **kwargs}
        if len(args) > len(self.positional):
            return None
        for name, value in zip(self.positional[: len(args)], args, strict=True):
            if name in kwargs:
                return None
            arguments[name] = value
        complete = all(name in arguments for name in self.names)
        return arguments if complete and (self.takes_any or len(arguments) == len(self.names)) else None

    def require_served_by(self, replacement: "Parameters") -> None:
        """The replacement, whose first parameter is `original`, must know each of these and need no other."""
        known = replacement.names[1:]
        all_named = len(self.names) + self.takes_any == len(self.all)
        all_known = replacement.takes_any or (not self.takes_any and set(self.names) <= set(known))
        if not (all_named and all_known and set(known) - set(replacement.defaults) <= set(self.names)):
            found = ", ".join(parameter.name for parameter in self.all)
            raise Unreachable(f"this version takes ({found}), expected ({', '.join(known)})")
