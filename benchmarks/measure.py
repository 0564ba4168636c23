"""Runs one benchmark and holds it to its target."""

from dataclasses import dataclass, field

import torch
import torchvision

from benchmarks.case import Benchmark, Peer, Target
from benchmarks.switching import time_with_and_without
from benchmarks.timing import peak_bytes, time_side_by_side
from mylib import ops

CUDA_TARGET = Target(reference=1)  # a benchmark's own target is for the CPU


@dataclass
class Result:
    name: str
    against: str
    seconds: dict[str, float]
    """By contender: "mylib", "reference", the peers and "floor"."""
    wrong: str | None = None
    misses: list[str] = field(default_factory=list)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    chart: str | None = None
    shares: dict[str, float] = field(default_factory=dict)
    """Of the time, that in `Case.stages`."""
    wrong_peers: dict[str, str] = field(default_factory=dict)
    """Why the results of these peers differ from the reference's. They still count as contenders."""

    @property
    def best_peer(self) -> str:
        """The fastest contender but mylib; it may be the reference."""
        return min(self.seconds.keys() - {"mylib", "floor"}, key=self.seconds.__getitem__)

    def speedup(self, contender: str) -> float:
        return self.seconds[contender] / self.seconds["mylib"]


def misses_of(result: Result, target: Target) -> list[str]:
    misses = []
    if target.reference and result.speedup("reference") < target.reference:
        misses.append(f"{target.reference:g}× {result.against}")
    if target.best_peer and result.speedup(result.best_peer) < target.best_peer:
        misses.append(f"{target.best_peer:g}× the best peer")
    if target.floor and 1 / result.speedup("floor") > target.floor:
        misses.append(f"{target.floor:g}× the floor")
    return misses


def measure(benchmark: Benchmark, device: str, seed: int = 0, with_peers: bool = True) -> Result:
    torch.manual_seed(seed)
    with torch.device(device):
        case = benchmark.build()
    calls = {"mylib": lambda: case.run(ops), "reference": case.reference or (lambda: case.run(torchvision.ops))}
    ours, expected = calls["mylib"](), calls["reference"]()
    wrong = case.check(ours, expected)
    peaks = {name: peak_bytes(call, device) for name, call in calls.items()} if benchmark.memory else {}
    peers = case.peers() if with_peers and device == "cpu" else {}
    wrong_peers = {
        name: reason
        for name, peer in peers.items()
        if (reason := (peer.check if isinstance(peer, Peer) else case.check)(peer(), expected))
    }
    del ours, expected
    calls |= peers
    if case.floor:
        calls["floor"] = case.floor
    if case.stages is None:
        seconds, shares = time_side_by_side(calls, device), dict[str, float]()
    else:
        seconds, shares = time_with_and_without(calls["reference"], case.stages)
    result = Result(benchmark.name, benchmark.against, seconds, wrong, [], peaks, benchmark.chart, shares, wrong_peers)
    result.misses = misses_of(result, benchmark.target if device == "cpu" else CUDA_TARGET)
    return result
