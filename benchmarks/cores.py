"""Models each case's speed-up on many cores, from the time of each task on one.

The kernels plan for 16 and for 64 threads, and run the tasks of that plan one after another. The model hands those to
whichever thread falls free first, and counts everything outside them, torch's own operators included, as serial. It
knows nothing of memory bandwidth or shared caches, so it gives a bound, not a measurement.
"""

import argparse
import heapq
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.case import Call
from benchmarks.cases import all_benchmarks
from benchmarks.table import figure, markdown
from mylib import ops

THREADS = (16, 64)
AIM, SHORTEST_JUDGED_S = 12, 5e-3  # on the first of THREADS
WAKING_THREADS_S = 5e-6
NOT_OPERATORS = ("model/", "trained/", "ultralytics/", "recurrent/")
SEQUENTIAL = ("nms/", "nms_rotated/", "soft_nms/")  # greedy selection within one class


@dataclass(frozen=True)
class Region:
    """One parallel loop."""

    setup: float
    """The seconds that each thread spends outside its tasks."""
    tasks: Sequence[float]

    def seconds_on(self, threads: int) -> float:
        free_at = [0.0] * threads
        for task in self.tasks:
            heapq.heapreplace(free_at, free_at[0] + task)
        return WAKING_THREADS_S + self.setup + max(free_at)


@dataclass(frozen=True)
class Recording:
    serial: float
    regions: Sequence[Region]

    @property
    def task_counts(self) -> tuple[int, ...]:
        return tuple(len(region.tasks) for region in self.regions)

    def seconds_on(self, threads: int) -> float:
        return self.serial + sum(region.seconds_on(threads) for region in self.regions)


def record(call: Call, threads: int) -> Recording:
    """Runs `call` as planned for `threads`. Torch must be set to one thread."""
    torch.ops.mylib._start_task_clock(threads)
    try:
        start = time.thread_time()
        call()
        total = time.thread_time() - start
    finally:
        regions = torch.ops.mylib._stop_task_clock()
    return Recording(total - sum(map(sum, regions)), [Region(laps[0] + laps[-1], laps[1:-1]) for laps in regions])


def least_disturbed(recordings: Sequence[Recording]) -> Recording:
    """The shortest time that each step took, in recordings of one plan."""
    # The tasks that fetch a result's pages vary with its address.
    usual = statistics.mode(recording.task_counts for recording in recordings)
    recordings = [recording for recording in recordings if recording.task_counts == usual]
    regions = [
        Region(min(each.setup for each in same), [min(times) for times in zip(*(e.tasks for e in same), strict=True)])
        for same in zip(*(recording.regions for recording in recordings), strict=True)
    ]
    return Recording(min(recording.serial for recording in recordings), regions)


def model(name: str, call: Call, repeats: int) -> list[str]:
    call()
    rounds = [[record(call, threads) for threads in (1, *THREADS)] for _ in range(repeats)]
    alone, *plans = map(least_disturbed, zip(*rounds, strict=True))
    speedups = [alone.serial / plan.seconds_on(threads) for plan, threads in zip(plans, THREADS, strict=True)]
    judged = alone.serial > SHORTEST_JUDGED_S and not name.startswith(SEQUENTIAL)
    return [
        name,
        figure(alone.serial * 1e3),
        f"{plans[0].serial / alone.serial:.1%}",
        f"{sum(len(region.tasks) for region in plans[0].regions):,}",
        *(f"{speedup:.1f}×" for speedup in speedups),
        "" if not judged else "ok" if speedups[0] >= AIM else "short",
    ]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.cores", description=__doc__)
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="run only the cases whose names start so")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args(argv)
    prefixes = tuple(options.prefixes or [""])
    chosen = [b for name, b in all_benchmarks().items() if name.startswith(prefixes) and b.runs_on("cpu")]
    chosen = [benchmark for benchmark in chosen if not benchmark.name.startswith(NOT_OPERATORS)]
    if not chosen:
        parser.error(f"no operator's case starts with {' or '.join(prefixes)}")
    if options.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {options.repeats}")
    torch.set_num_threads(1)
    rows = []
    for number, benchmark in enumerate(chosen, 1):
        print(f"[{number:2}/{len(chosen)}] {benchmark.name}", file=sys.stderr)
        torch.manual_seed(0)
        rows.append(model(benchmark.name, partial(benchmark.build().run, ops), options.repeats))
    modelled = [f"Model, {threads} threads" for threads in THREADS]
    print(markdown([["Case", "One thread, ms", "Serial", "Tasks", *modelled, f"{AIM}× on {THREADS[0]}"], *rows]))
    print("\nThe speed-ups are a model of the recorded tasks, not measurements on that many cores.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
