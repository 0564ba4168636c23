"""Times each operator beside its reference on shapes drawn from wide ranges, and lists the worst ratios.

Exits with 1 if a call that takes the reference over 50 µs takes mylib more than 10% longer.
"""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass

import torch

from benchmarks.case import Call
from benchmarks.shapes.dice import Trial
from benchmarks.shapes.draws import DRAWS, trial_of
from benchmarks.table import figure, markdown

SHORTEST_JUDGED_S, MOST_SLOWDOWN = 50e-6, 1.1
FIRST_LOOK_S, LATER_LOOKS_S = 0.004, (0.06, 1.0)


@dataclass(frozen=True)
class Timing:
    label: str
    ours: float
    reference: float

    @property
    def speedup(self) -> float:
        return self.reference / self.ours

    @property
    def is_slow(self) -> bool:
        return self.reference > SHORTEST_JUDGED_S and self.ours > MOST_SLOWDOWN * self.reference


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_in_turns(label: str, trial: Trial, duration: float) -> Timing:
    """Each keeps its best time, of at least two."""
    turns: list[tuple[float, float]] = []
    deadline = time.perf_counter() + duration
    while len(turns) < 2 or time.perf_counter() < deadline:
        turns.append((seconds_of(trial.ours), seconds_of(trial.reference)))
    return Timing(label, *map(min, zip(*turns, strict=True)))


def measure(operator: str, seed: int, duration: float) -> Timing:
    trial = trial_of(operator, seed)
    return time_in_turns(f"{operator}, seed {seed}: {trial.description}", trial, duration)


def measure_all(operator: str, seeds: range) -> list[Timing]:
    """A call that seems to lose is timed again later, since other work can slow a machine for seconds on end."""
    timings = {seed: measure(operator, seed, FIRST_LOOK_S) for seed in seeds}
    for duration in LATER_LOOKS_S:
        for seed, earlier in timings.items():
            if earlier.is_slow:
                later = measure(operator, seed, duration)
                timings[seed] = Timing(
                    later.label, min(earlier.ours, later.ours), min(earlier.reference, later.reference)
                )
    return list(timings.values())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help=f"default: all of {', '.join(DRAWS)}")
    parser.add_argument("--count", type=int, default=300, help="shapes for each operator (default: 300)")
    parser.add_argument("--seed", type=int, default=0, help="of the first shape; the next has the next")
    parser.add_argument("--worst", type=int, default=3, help="how many to list for each operator (default: 3)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args(argv)
    if unknown := [operator for operator in options.operators if operator not in DRAWS]:
        parser.error(f"no shapes for {', '.join(unknown)}; there are: {', '.join(DRAWS)}")
    if min(options.count, options.threads) < 1:
        parser.error("--count and --threads must be at least 1")
    torch.set_num_threads(options.threads)
    summary, worst, slow = [], [], 0
    for operator in options.operators or DRAWS:
        print(operator, file=sys.stderr)
        timings = measure_all(operator, range(options.seed, options.seed + options.count))
        judged = sorted((t for t in timings if t.reference > SHORTEST_JUDGED_S), key=lambda timing: timing.speedup)
        losses = sum(timing.is_slow for timing in judged)
        median = statistics.median(timing.speedup for timing in timings)
        least = f"{figure(judged[0].speedup)}×" if judged else ""
        summary.append([operator, str(len(judged)), f"{figure(median)}×", least, str(losses)])
        worst += judged[: options.worst]
        slow += losses
    rows = [[f"{figure(t.speedup)}×", figure(t.ours * 1e3), figure(t.reference * 1e3), t.label] for t in worst]
    print(markdown([["Speed-up", "mylib, ms", "Reference, ms", "Call"], *rows]) + "\n")
    print(markdown([["Operator", "Calls over 50 µs", "Median speed-up", "Least", "Over 10% slower"], *summary]))
    return int(slow > 0)


if __name__ == "__main__":
    sys.exit(main())
