"""Puts a client's replacement behind one function of its library."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

from mylib.compat._pair import Arguments, Pair, run_with
from mylib.compat._routing import Junction
from mylib.compat.checking._probe import Sample
from mylib.compat.patching._origins import LIBRARIES, is_the_users, layers_of, package_of
from mylib.compat.patching._parameters import Parameters
from mylib.compat.patching._redirect import Redirect, Undo, Unreachable, copy_of
from mylib.compat.patching._trust import Trust

MISFITS: dict[object, str | None] = {}
"""For each switched function, why its signature does not fit. It is redirected all the same, to count its calls."""


def without_the_users_wrappers(function: Any) -> Any:
    """What a user has wrapped around a library's function stays as it is, and the function inside is switched."""
    inside = function
    while is_the_users(inside) and (wrapped := getattr(inside, "__dict__", {}).get("__wrapped__")) is not None:
        inside = wrapped
    return function if is_the_users(inside) else inside


@dataclasses.dataclass
class Replacement:
    """Its fields are the arguments of `replaces`."""

    function: Callable[..., Any]
    probe: Callable[[Sample, Any], Iterable[Arguments]]
    name: str | None
    keeps: Sequence[str]
    bypasses: Sequence[str]
    in_models: bool
    settings: dict[str, Any]
    _prepared: dict[FunctionType, tuple[Redirect, Junction]] = dataclasses.field(default_factory=dict)

    def install(self, label: str, owner: Any, function: Any) -> Undo:
        inner = layers_of(function)[-1]
        is_a_copy = self.in_models and label.partition(".")[0] not in LIBRARIES
        is_the_librarys = is_a_copy or package_of(inner) in LIBRARIES
        if not is_the_librarys or getattr(inner, "__name__", None) != label.rpartition(".")[2]:
            raise Unreachable("it has been replaced")
        if not (isinstance(function, FunctionType) and isinstance(inner, FunctionType)):
            raise Unreachable(f"it is a {type(function).__name__} here, not a Python function")
        if function not in self._prepared or not self._prepared[function][0].still_fits():
            self._prepared[function] = self._prepare(label, owner, function)
        redirect, junction = self._prepared[function]
        junction.start()
        return redirect.install()

    def _prepare(self, label: str, owner: Any, function: FunctionType) -> tuple[Redirect, Junction]:
        original, replacement = copy_of(function), self.function
        parameters, defaults = Parameters(original), original.__defaults__
        misfit = MISFITS[function] = parameters.misfit(Parameters(replacement))

        def ours(arguments: Arguments) -> Any:
            return run_with(replacement, theirs, arguments)

        def theirs(arguments: Arguments) -> Any:
            # By position where it can: a decorator may look for `self` there.
            rest = {key: value for key, value in arguments.items() if key not in parameters.positional}
            return original(*[arguments[key] for key in parameters.positional], **rest)

        def probes(sample: Sample) -> Iterator[Arguments]:
            for call in self.probe(sample, owner):
                known = {key: value for key, value in call.items() if parameters.takes_any or key in parameters.names}
                yield {**parameters.defaults, **known}

        trust = None if "*" in self.keeps else Trust(function, owner, self.keeps, self.bypasses)
        junction = Junction(
            Pair(label, self.name or label, ours, theirs, probes, **self.settings), function, trust, misfit
        )

        def handle(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if function.__defaults__ != defaults or misfit:
                return junction.leave(misfit or "its defaults have been changed", lambda: as_it_is(args, kwargs))
            arguments = parameters.bind(args, kwargs)
            return original(*args, **kwargs) if arguments is None else junction(arguments)

        def as_it_is(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if function.__defaults__ == defaults:
                return original(*args, **kwargs)
            changed = copy_of(original)
            changed.__defaults__ = function.__defaults__
            return changed(*args, **kwargs)

        return Redirect(function, original, handle), junction
