"""Builds in place from nothing, with a progress line. `python -m mylib build` comes here, so it does without ninja."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from graphlib import TopologicalSorter

from buildtools.graph import FAILURE, ROOT, Graph, Step, job_count
from buildtools.library import build_library

_REPORTS_IN_A_LOG = 10


def _stages(graph: Graph) -> Iterator[list[Step]]:
    """The steps of a stage need only those of earlier ones."""
    order = TopologicalSorter({output: graph.steps.keys() & step.inputs for output, step in graph.steps.items()})
    order.prepare()
    while ready := order.get_ready():
        yield [graph.steps[output] for output in ready]
        order.done(*ready)


def _run_step(step: Step) -> None:
    step.output.parent.mkdir(parents=True, exist_ok=True)
    for extra in [[], [step.else_with]] if step.else_with else [[]]:
        result = subprocess.run([*step.command, *extra], cwd=ROOT, capture_output=True, text=True, errors="replace")
        if result.returncode == 0:
            return
    raise SystemExit(f"\n{result.stdout}{result.stderr}{FAILURE}")


def _show_progress(done: int, total: int) -> None:
    line = f"Compiling mylib: {done} of {total} steps"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if done == total else "", file=sys.stderr, flush=True)
    elif done == total or done % (total // _REPORTS_IN_A_LOG + 1) == 0:
        print(line, file=sys.stderr, flush=True)


def run_every_step(graph: Graph) -> None:
    pool, done = ThreadPoolExecutor(job_count()), 0
    _show_progress(done, len(graph.steps))
    try:
        for stage in _stages(graph):
            for finished in as_completed([pool.submit(_run_step, step) for step in stage]):
                finished.result()
                done += 1
                _show_progress(done, len(graph.steps))
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    build_library(run=run_every_step)
