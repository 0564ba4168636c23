"""The time of a call, on a noisy machine."""

import statistics
import time

from benchmarks.case import Call


def time_side_by_side(calls: dict[str, Call], rounds: int = 3, turn_s: float = 0.15) -> dict[str, float]:
    """Seconds per call: the contenders take turns, and each keeps the median of its best turn."""
    best = dict.fromkeys(calls, float("inf"))
    for call in calls.values():
        call()
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.05)  # lets the previous contender's spinning threads go to sleep
            samples, spent = [], 0.0
            while spent < turn_s:
                samples.append(_time_on_the_clock(call))
                spent += samples[-1]
            best[name] = min(best[name], statistics.median(samples))
    return best


def _time_on_the_clock(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
