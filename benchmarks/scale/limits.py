"""Arguments that set the cost, under a cap on memory and time: at a limit the call works, beyond it it is refused."""

import multiprocessing
import resource
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.scale import Row
from mylib import ops

HEADING = ["Case", "Outcome", "ms"]
MEMORY_CAP, SECONDS_CAP, AT_ONCE_S = 4 << 30, 20, 0.1


def pool(name: str, output_size: int = 2, side: float = 4, **options: int) -> None:
    box = [2.0, 2, side, side, 30] if name == "roi_align_rotated" else [0.0, 0, side, side]
    getattr(ops, name)(
        torch.ones(1, 4 if name.startswith("ps_") else 1, 4, 4), [torch.tensor([box])], output_size, **options
    )


def pad_detections(max_output: int) -> None:
    ops.multiclass_nms(torch.ones(1, 3, 4), torch.ones(1, 3, 2), 0.5, 0.1, max_output)


def convolve(padding: int) -> None:
    image = torch.ones(1, 1, 4, 4)
    ops.deform_conv2d(image, torch.zeros(1, 2, 1, 1), torch.ones(1, 1, 1, 1), None, (2**24, 2**24), (padding, padding))


def decode(size: int) -> None:
    ops.decode_rle([{"size": [size, 2**15], "counts": [size * 2**15]}])


def _attempt(call: Callable[[], None], answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    start = time.perf_counter()
    try:
        call()
        answer.send((None, time.perf_counter() - start))
    except Exception as error:
        answer.send((str(error), time.perf_counter() - start))


def under_caps(call: Callable[[], None], refused: str | None) -> Row:
    """`refused` is the argument that the error must name, or None if the call must work."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_attempt, args=(call, sender))
    process.start()
    error, seconds = receiver.recv() if receiver.poll(SECONDS_CAP) else ("it hung or died", SECONDS_CAP)
    process.kill()
    process.join()
    row = Row(["error" if error else "works", f"{seconds * 1e3:,.1f}"])
    if not refused:
        row.fault = error
    elif not error or refused not in error or seconds > AT_ONCE_S:
        row.fault = f"not refused at once by name: {error}"
    return row


def checks() -> dict[str, Callable[[], Row]]:
    found: dict[str, Callable[[], Row]] = {}

    def add(name: str, call: Callable[..., Any], argument: str, works: int, refused: int) -> None:
        for value, named in ((works, None), (refused, argument), (2**40, argument)):
            found[f"{name}/{argument}={value}"] = partial(under_caps, partial(call, **{argument: value}), named)

    for name in ("roi_align", "roi_align_rotated", "ps_roi_align"):
        add(name, partial(pool, name), "sampling_ratio", 1024, 1025)
        found[f"{name}/box of side 1e9"] = partial(under_caps, partial(pool, name, side=1e9), None)
    for name in ("roi_align", "roi_align_rotated", "roi_pool"):
        add(name, partial(pool, name), "output_size", 4096, 4097)
    add("multiclass_nms", pad_detections, "max_output", 2**24, 2**24 + 1)
    add("deform_conv2d", convolve, "padding", 2**23 - 2, 2**23 - 1)
    add("decode_rle", decode, "size", 2**16, 2**16 + 1)
    return found
