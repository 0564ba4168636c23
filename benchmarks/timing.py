"""Time and peak memory of a call, on a noisy machine."""

import ctypes
import gc
import re
import statistics
import time
from pathlib import Path

import torch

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


def peak_bytes(call: Call, device: str) -> int:
    """The most memory that `call` holds at once, its results included. On the CPU this needs Linux with glibc."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    call()
    return max(_status_bytes("VmHWM") - before, 0)


def resident_bytes() -> int:
    """The memory in use, once the allocator has handed back what is free."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status_bytes("VmRSS")


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
