"""Binds a call's arguments to their names."""

import inspect
from collections.abc import Callable
from typing import Any

from mylib.compat._pair import Arguments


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

    def misfit(self, replacement: "Parameters") -> str | None:
        """The replacement, whose first parameter is `original`, must know each of these and need no other."""
        known = replacement.names[1:]
        all_named = len(self.names) + self.takes_any == len(self.all)
        all_known = replacement.takes_any or (not self.takes_any and set(self.names) <= set(known))
        if not (all_named and all_known and set(known) - set(replacement.defaults) <= set(self.names)):
            found = ", ".join(parameter.name for parameter in self.all)
            return f"this version takes ({found}), expected ({', '.join(known)})"
        return None
