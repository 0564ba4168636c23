"""The memory that a call takes."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch


def peak_bytes(call: Callable[[], object], device: str) -> int:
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
