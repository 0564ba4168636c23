"""Matches `accelerate`'s arguments `only` and `skip` against the names of libraries, modules, classes and functions."""

import difflib
import fnmatch
from collections.abc import Iterable

from mylib.compat._log import Log
from mylib.compat.patching._patches import PATCHES, Change


def is_chosen(change: Change, log: Log) -> bool:
    def is_among(names: Iterable[str]) -> bool:
        return any(_is_meant(name, full) for name in names for full in (change.label, *change.aliases))

    return (log.only is None or is_among(log.only)) and not is_among(log.skip)


def _is_meant(name: str, full_name: str) -> bool:
    """A name may be the start or the end of a full one."""
    return f"{full_name}.".startswith(f"{name}.") or full_name.endswith(f".{name}")


def checked_names(option: str, names: Iterable[str] | str) -> tuple[str, ...]:
    """A misspelt name would silently choose nothing. Every client must have been loaded."""
    if not isinstance(names, Iterable):
        raise TypeError(f"accelerate: {option} must be a list of names, got {type(names).__name__}")
    found = (names,) if isinstance(names, str) else tuple(names)
    patterns = [pattern.split(".") for patch in PATCHES for pattern in patch.names]
    for name in found:
        if not isinstance(name, str):
            raise TypeError(f"accelerate: {option} must be a list of names, got a {type(name).__name__} in it")
        if not any(_may_match(name.split("."), pattern) for pattern in patterns):
            known = {part for pattern in patterns for part in (pattern[0], pattern[-1], ".".join(pattern))}
            close = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"accelerate: {option} has {name!r}, which is no library or function that is switched{hint}"
            )
    return found


def _may_match(parts: list[str], pattern: list[str]) -> bool:
    def fit(parts: list[str], pattern: list[str]) -> bool:
        return len(parts) == len(pattern) and all(map(fnmatch.fnmatchcase, parts, pattern))

    count = len(parts)
    is_a_class = pattern[-2:-1] != ["*"] and parts[-1][:1].isupper() and fit(parts, pattern[:-1][-count:])
    # A function may be defined in a module below the one that it is imported from.
    is_at_home = count > len(pattern) and fit([*parts[: len(pattern) - 1], parts[-1]], pattern)
    return fit(parts, pattern[:count]) or fit(parts, pattern[-count:]) or is_a_class or is_at_home
