"""Times the first training call of `Recurrent(compile=True)` and of `torch.compile` on the Python loop.

Each runs in a new process with an empty compiler cache. The loop takes minutes, so `make bench` leaves this out.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch

from benchmarks.cases.recurrent import LENGTH, GRUStep, python_loop
from mylib.layers import Recurrent


def first_call(unrolled: bool, length: int) -> tuple[float, float]:
    """Seconds on the clock, and of processor time with the C++ compiler's."""
    step, sequence, state = GRUStep(32), torch.randn(length, 8, 32), torch.zeros(8, 32)
    torch.compile(torch.sin)(state)  # Inductor's start-up is the same for both, and paid once in a process
    run = torch.compile(partial(python_loop, step)) if unrolled else Recurrent(step, compile=True)
    clock, processor = time.perf_counter(), sum(os.times()[:4])
    run(sequence, state)[0].sum().backward()
    return time.perf_counter() - clock, sum(os.times()[:4]) - processor


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("--length", type=int, default=LENGTH)
    length = parser.parse_args().length
    for name, unrolled in (("Recurrent(compile=True)", False), ("torch.compile of the loop", True)):
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, TORCHINDUCTOR_COMPILE_THREADS="1")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                clock, processor = pool.submit(first_call, unrolled, length).result()
        print(f"{name}, {length} steps: {clock:.1f} s ({processor:.1f} s of processor time)", flush=True)


if __name__ == "__main__":
    main()
