"""What test_large_calls.py runs in processes of their own."""

import gc
import time

import torch
from support.processes import allocated_bytes

from benchmarks.cases import all_benchmarks
from mylib import ops


def kept_after_a_huge_call(names: list[str]) -> dict[str, int]:
    """For each benchmark, the bytes still held after a call of twice the size that warmed it up."""
    gc.freeze()
    kept = {}
    for name in names:
        build = all_benchmarks()[name].build
        build().run(ops)
        before = allocated_bytes()
        build(scale=2).run(ops)
        kept[name] = allocated_bytes() - before
    return kept


def share_of_other_threads(name: str, threads: int) -> float:
    """The part of a benchmark's processor time that is not the calling thread's. Idle threads must not spin."""
    torch.set_num_threads(1)
    case = all_benchmarks()[name].build()
    torch.set_num_threads(threads)
    process, caller = time.process_time(), time.thread_time()
    while time.process_time() - process < 0.1:
        case.run(ops)
    return 1 - (time.thread_time() - caller) / (time.process_time() - process)
