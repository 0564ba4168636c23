"""What a client declares: reversible changes to the modules of another library."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

from mylib.compat._log import Log
from mylib.compat._pair import Arguments, Correction
from mylib.compat.checking._probe import Sample
from mylib.compat.patching._redirect import Lacking, Undo
from mylib.compat.patching._replacement import Replacement, without_the_users_wrappers

Probe = Callable[[Sample, Any], Iterable[Arguments]]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Change(NamedTuple):
    label: str
    """In the report."""
    place: object
    """What it changes. Changes with one place are installed once, and undone when the last holder lets go."""
    install: Callable[[], Undo]
    """It may raise `Unreachable`."""
    aliases: tuple[str, ...] = ()
    """Other full names by which `only` and `skip` know it."""


class Patch(NamedTuple):
    modules: str
    """A module's name, or a pattern with `*`."""
    changes: Callable[[ModuleType, Log], Iterable[Change]]
    path: str = ""
    in_models: bool = False
    names: tuple[str, ...] = ()
    """Patterns for the full names of what it changes."""


PATCHES: list[Patch] = []


def patches(modules: str, names: Iterable[str] = ()) -> Callable[[_Function], _Function]:
    """For changes that `replaces` cannot make. The decorated function is a `Patch.changes`."""

    def register(changes: _Function) -> _Function:
        PATCHES.append(Patch(modules, changes, names=tuple(names)))
        return changes

    return register


def replaces(
    modules: str,
    path: str,
    probe: Probe,
    *,
    name: str | None = None,
    flips: float = 0.0,
    is_safe: Callable[[Arguments], bool] | None = None,
    eager_only: bool = False,
    export_only: bool = False,
    keeps_halves: bool = False,
    in_models: bool = False,
    keeps: Sequence[str] = (),
    bypasses: Sequence[str] = (),
    corrects: Sequence[Correction] = (),
    compared_as: Callable[[Any, Arguments], Any] | None = None,
) -> Callable[[_Function], _Function]:
    """Makes the decorated function run in place of another library's. `mylib.compat.clients` tells how.

    Args:
        modules: the name of the module that holds the function, or a pattern with `*`.
        path: "function", "Class.method", or a pattern for the class, as in "*.method". What a pattern does not find is
            passed over. Otherwise the report says that this version lacks it.
        probe: `probe(sample, owner)` yields the arguments of tiny calls. `owner` is the class, or else the module.
        name: under which calls are counted, if not the function's own.
        flips: the share of the pixels of a mask or label map that rounding may change.
        is_safe: says of a call's arguments whether the original survives them. If not, `check=True` does not run it.
        eager_only: the replacement branches on values, so torch.compile and torch.export get the original.
        export_only: it runs only in torch.export, under `accelerate(export=True)`.
        keeps_halves: it rounds half precision as the original does, so a check must not widen the original's input.
        in_models: it is also looked for in the modules that define the classes of `accelerate(model)`.
        keeps: the functions, methods and attributes that it still calls as the original does, by their last names, as
            in ["decode_single", "head"]. They need not be the library's own. ["*"] says that it runs the whole
            original, and is right whatever that does.
        bypasses: what it bypasses that the original's code does not show. Each is a full name, such as
            "library.boxes.Boxes.area", or a path from an argument, such as "self.loss_boxes". A list or a dict on such
            a path stands for its items. What a release lacks is passed over.
        corrects: the faults of the original that it does not share.
        compared_as: `compared_as(result, arguments)` gives what is compared in place of each side's result, such as
            the kept indices with equal scores in a fixed order.
    """

    def register(replacement: _Function) -> _Function:
        settings = {
            "flips": flips,
            "is_safe": is_safe,
            "eager_only": eager_only,
            "export_only": export_only,
            "keeps_halves": keeps_halves,
            "corrects": corrects,
            "compared_as": compared_as,
        }
        replacing = Replacement(replacement, probe, name, keeps, bypasses, in_models, settings)

        def changes(module: ModuleType, log: Log) -> Iterator[Change]:
            if export_only and not log.export:
                return
            found = list(_find(module, path))
            for owner, found_path, function in found:
                label, function = f"{module.__name__}.{found_path}", without_the_users_wrappers(function)
                at_home = f"{getattr(function, '__module__', '')}.{found_path}"
                aliases = (at_home, name or label, *([label.rpartition(".")[0]] if "." in found_path else []))
                yield Change(label, function, functools.partial(replacing.install, label, owner, function), aliases)
            if not found and module.__name__ == modules and "*" not in path:
                yield Change(f"{modules}.{path}", None, _lacking, (name,) if name else ())

        names = (f"{modules}.{path}", *([name] if name else []))
        PATCHES.append(Patch(modules, changes, path, in_models, names))
        return replacement

    return register


def _lacking() -> Undo:
    raise Lacking("this version lacks it")


def _find(module: ModuleType, path: str) -> Iterator[tuple[Any, str, Any]]:
    """It reads `vars`, which neither wakes a lazy module nor finds what a class inherits."""
    classes, _, name = path.rpartition(".")
    owners: dict[str, Any] = {"": module}
    if classes:
        owners = {
            f"{key}.": value
            for key, value in list(vars(module).items())
            if issubclass(type(value), type)
            and (key == classes or (value.__module__ == module.__name__ and fnmatch.fnmatchcase(key, classes)))
        }
    for prefix, owner in owners.items():
        if (found := vars(owner).get(name)) is not None:
            yield owner, prefix + name, found.__func__ if isinstance(found, (staticmethod, classmethod)) else found
