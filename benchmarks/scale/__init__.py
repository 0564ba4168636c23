"""Checks at sizes far beyond the benchmarks'. Run them with `make scale`."""

from dataclasses import dataclass


@dataclass
class Row:
    """One line of a table, and what is wrong with it."""

    cells: list[str]
    fault: str | None = None
