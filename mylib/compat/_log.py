"""What one call of `accelerate` asked for, what has happened since, and the report of it. It is plain data."""

import dataclasses
from collections import Counter
from typing import NamedTuple

_MAX_RECORDED = 1000
_MAX_LISTED = 20


class Difference(NamedTuple):
    """A call for which mylib and the original gave different results."""

    function: str
    shapes: list[list[int]]
    detail: str

    def __str__(self) -> str:
        return f"{self.function} on shapes {self.shapes}: {self.detail}"


class DifferenceWarning(UserWarning):
    """Issued under `accelerate(check=True)` for each `Difference`."""


def count_reason(counter: Counter[str], name: str, reason: str) -> None:
    """Reasons may quote shapes, so their number is bounded."""
    line = f"{name}, {reason}"
    counter[line if line in counter or len(counter) < _MAX_RECORDED else f"{name}, for other reasons"] += 1


@dataclasses.dataclass(eq=False)
class Log:
    check: bool = False
    export: bool = False
    devices: tuple[str, ...] = ("cpu",)
    switched: list[str] = dataclasses.field(default_factory=list)
    provided: list[str] = dataclasses.field(default_factory=list)
    unreached: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why, for each thing that is out of reach. What failed its probe is in `switched` too."""
    calls: Counter[str] = dataclasses.field(default_factory=Counter)
    declined: Counter[str] = dataclasses.field(default_factory=Counter)
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    differences: list[Difference] = dataclasses.field(default_factory=list)
    compared: int = 0
    difference_count: int = 0

    def add_comparison(self, difference: Difference | None) -> None:
        self.compared += 1
        self.difference_count += difference is not None
        if difference and len(self.differences) < _MAX_RECORDED:
            self.differences.append(difference)

    def forget_calls(self) -> None:
        for record in (self.calls, self.declined, self.skipped, self.differences):
            record.clear()
        self.compared = self.difference_count = 0

    def merge(self, other: "Log") -> None:
        """Adds what another process did."""
        self.switched += other.switched
        self.provided += other.provided
        self.unreached |= other.unreached
        self.calls += other.calls
        self.declined += other.declined
        self.skipped += other.skipped
        self.differences += other.differences
        self.compared += other.compared
        self.difference_count += other.difference_count

    def report(self, awaited: list[str], undone: bool = False) -> str:
        def counted(reasons: Counter[str]) -> list[str]:
            return [f"{reason}: {count} calls" for reason, count in reasons.most_common(_MAX_LISTED)]

        switched = [name for name in dict.fromkeys(self.switched) if name not in self.unreached]
        sections = {f"Switched to mylib{' (undone since)' if undone else ''}": switched}
        if self.provided:
            sections["Provided by mylib"] = list(dict.fromkeys(self.provided))
        if awaited:
            sections["To be switched on import"] = awaited
        sections["Out of reach"] = [f"{name}: {reason}" for name, reason in self.unreached.items()]
        sections["Calls"] = [f"{name}: {count}" for name, count in self.calls.items()]
        if self.declined:
            sections["Left to the original"] = counted(self.declined)
        if self.check:
            found = list(map(str, self.differences[:_MAX_LISTED]))
            sections[f"Differences ({self.difference_count} in {self.compared} compared calls)"] = found
            sections["Not compared"] = counted(self.skipped)
        return "\n".join(
            line for title, lines in sections.items() for line in (f"{title}:", *(f"  {x}" for x in lines or ["none"]))
        )
