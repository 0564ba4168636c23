"""What one call of `accelerate` asked for, and what has happened since. It is plain data."""

import dataclasses
import warnings
from collections import Counter
from typing import NamedTuple

_MAX_RECORDED = 1000


class Difference(NamedTuple):
    """A call for which mylib and the original gave different results."""

    function: str
    shapes: list[list[int]]
    detail: str

    def __str__(self) -> str:
        return f"{self.function} on shapes {self.shapes}: {self.detail}"


class DifferenceWarning(UserWarning):
    """Issued under `accelerate(check=True)` for each `Difference`."""


class OutOfReachWarning(UserWarning):
    """Issued once for each function of an imported library that `accelerate` cannot switch."""


_warned: set[str] = set()


def warn_once(message: str, category: type[Warning] = OutOfReachWarning) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, category, stacklevel=2)


def count_reason(counter: Counter[str], name: str, reason: str) -> None:
    """Reasons may quote shapes, so their number is bounded."""
    line = f"{name}, {reason}"
    counter[line if line in counter or len(counter) < _MAX_RECORDED else f"{name}, for other reasons"] += 1


@dataclasses.dataclass(eq=False)
class Log:
    check: bool = False
    export: bool = False
    devices: tuple[str, ...] = ("cpu",)
    strict: bool = False
    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()
    switched: list[str] = dataclasses.field(default_factory=list)
    provided: list[str] = dataclasses.field(default_factory=list)
    unreached: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why, for each thing that is out of reach. What failed its probe is in `switched` too."""
    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    nanoseconds: Counter[str] = dataclasses.field(default_factory=Counter)
    corrections: Counter[str] = dataclasses.field(default_factory=Counter)
    declined: Counter[str] = dataclasses.field(default_factory=Counter)
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    differences: list[Difference] = dataclasses.field(default_factory=list)
    compared: int = 0
    difference_count: int = 0

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(vars(Log()) | state)  # a pickled model may hold the handle of an earlier release

    def add_unreached(self, label: str, reason: str) -> None:
        self.unreached[label] = reason
        warn_once(f"mylib leaves {label} to the original: {reason}")

    def add_comparison(self, difference: Difference | None) -> None:
        self.compared += 1
        self.difference_count += difference is not None
        if difference and len(self.differences) < _MAX_RECORDED:
            self.differences.append(difference)

    def forget_calls(self) -> None:
        for record in (self.calls, self.nanoseconds, self.corrections, self.declined, self.skipped, self.differences):
            record.clear()
        self.compared = self.difference_count = 0

    def merge(self, other: "Log") -> None:
        """Adds what another process did."""
        self.switched += other.switched
        self.provided += other.provided
        self.unreached |= other.unreached
        self.calls += other.calls
        self.nanoseconds += other.nanoseconds
        self.corrections += other.corrections
        self.declined += other.declined
        self.skipped += other.skipped
        self.differences += other.differences
        self.compared += other.compared
        self.difference_count += other.difference_count
