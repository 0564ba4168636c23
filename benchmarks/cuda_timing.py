"""Time on a GPU: from a cold second-level cache, and by graph replay, which leaves out Python and the launches."""

import functools
import statistics
import time

import torch

from benchmarks.case import Call

_MOST_SAMPLES, _FEWEST_SAMPLES, _SECONDS_FOR_A_CONTENDER = 25, 3, 0.15


def _captured(call: Call) -> Call | None:
    """None if the call waits for the device, as a graph cannot."""
    # A capture that fails can spoil the stream, so a wait is looked for beforehand.
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
        torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return graph.replay


@functools.cache
def _larger_than_the_cache() -> torch.Tensor:
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    return torch.empty(4 * cache_bytes, dtype=torch.uint8, device="cuda")


def _time_once(call: Call, is_graph: bool) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    _larger_than_the_cache().zero_()
    if not is_graph:  # or the host would get ahead while the cache is cleared, and hide its launches
        torch.cuda.synchronize()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _median_time(call: Call, is_graph: bool) -> float:
    call()
    samples: list[float] = []
    enough_at = time.perf_counter() + _SECONDS_FOR_A_CONTENDER
    while len(samples) < _FEWEST_SAMPLES or (len(samples) < _MOST_SAMPLES and time.perf_counter() < enough_at):
        samples.append(_time_once(call, is_graph))
    return statistics.median(samples)


def time_on_the_gpu(calls: dict[str, Call], may_replay: bool) -> tuple[dict[str, float], bool]:
    """Seconds per call, and whether they are those of graphs. Either every contender is replayed, or none is."""
    graphs = {}
    for name, call in calls.items():
        call()
        if may_replay and (replay := _captured(call)):
            graphs[name] = replay
    replayed = len(graphs) == len(calls)
    return {name: _median_time(call, replayed) for name, call in (graphs if replayed else calls).items()}, replayed
