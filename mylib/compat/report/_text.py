"""The text of a log: first what ran, then what was left and why, and last what is switched."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from mylib.compat._log import Log

_MAX_LISTED = 20
_MAX_CLASSES = 3
_WIDTH = 116


def text_of(log: Log, awaited: Sequence[str] = (), undone: bool = False) -> str:
    sections: dict[str, list[str]] = {}
    if ran := sorted(+log.calls, key=lambda name: -log.nanoseconds[name]):
        lines = [f"{name}: {_calls(log.calls[name])}, {_time(log.nanoseconds[name])}" for name in ran]
        sections["Ran on mylib"] = lines
    else:
        why = "Every call was left to the original." if log.declined else "No switched function was called."
        unseen = ["Calls of a provided extension are not counted."] if log.provided else []
        sections["Nothing ran on mylib"] = [why, "Calls in compiled code are not counted.", *unseen]
    sections["Provided by mylib"] = list(dict.fromkeys(log.provided))
    sections["Left to the original"] = _counted(log.declined)
    if log.check:
        found = list(map(str, log.differences[:_MAX_LISTED]))
        sections[f"Differences ({log.difference_count} in {log.compared} compared calls)"] = found or ["none"]
        sections["Corrections of the original"] = _counted(log.corrections)
        sections["Not compared"] = _counted(log.skipped)
    sections["Out of reach"] = [f"{name}: {reason}" for name, reason in log.unreached.items()]
    switched = [label for label in log.switched if label not in log.unreached]
    sections[f"Switched to mylib{' (undone since)' if undone else ''}"] = _by_library(switched)
    sections["To be switched on import"] = [", ".join(awaited)] if awaited else []
    return "\n".join(
        line for title, lines in sections.items() if lines for line in (f"{title}:", *(f"  {x}" for x in lines))
    )


def _calls(count: int) -> str:
    return f"{count:,} call{'' if count == 1 else 's'}"


def _time(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e9:,.1f} s" if nanoseconds >= 1e9 else f"{nanoseconds / 1e6:.2f} ms"


def _counted(reasons: Counter[str]) -> list[str]:
    lines = [f"{reason}: {_calls(count)}" for reason, count in reasons.most_common(_MAX_LISTED)]
    return lines + [f"and {len(reasons) - _MAX_LISTED} more"] * (len(reasons) > _MAX_LISTED)


def _by_library(labels: list[str]) -> list[str]:
    """By the short names that `only` and `skip` take. A method that several classes have stands without them."""
    owners: dict[str, dict[str, set[str]]] = {}
    for label in labels:
        library, *rest = label.partition(" ")[0].replace("::", ".").split(".")
        if not rest[-1].endswith("_backward"):
            owner = f"{rest[-2]}." if len(rest) > 1 and not rest[-2].islower() else ""
            owners.setdefault(library, {}).setdefault(rest[-1], set()).add(owner)

    def short(name: str, classes: set[str]) -> list[str]:
        return [name] if len(classes) > _MAX_CLASSES else [owner + name for owner in sorted(classes)]

    lines = [
        f"{library}: {', '.join(found for name, classes in names.items() for found in short(name, classes))}"
        for library, names in owners.items()
    ]
    return [part for line in lines for part in textwrap.wrap(line, _WIDTH, subsequent_indent="  ")]
