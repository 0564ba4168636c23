"""Runs one benchmark and holds it to its target."""

from dataclasses import dataclass, field

import torch
import torchvision

from benchmarks.case import Benchmark, Peer, Target
from benchmarks.cuda_timing import time_on_the_gpu
from benchmarks.switching import time_with_and_without
from benchmarks.timing import time_side_by_side
from mylib import ops
from scenes.memory import peak_bytes

# A benchmark's own target is for the CPU. On a GPU it follows from the reference: one kernel, or several to be fused.
CUDA_TARGETS = {
    "torchvision": Target(2),
    "torch.amax": Target(1),
    "the CPU": Target(1),
    "float32": Target(1),
    "roi_align": Target(1 / 3),
}
CUDA_TARGET_WHEN_FUSED = Target(5)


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
    replayed: bool = False
    """The times are those of CUDA graphs."""
    quality: dict[str, str] = field(default_factory=dict)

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
    quality = {"mylib": case.quality(ours), "reference": case.quality(expected)} if case.quality else {}
    del ours, expected
    calls |= peers
    if case.floor:
        calls["floor"] = case.floor
    result = Result(benchmark.name, benchmark.against, {}, wrong, [], peaks, benchmark.chart, wrong_peers=wrong_peers)
    result.quality = quality
    if case.stages is not None:
        result.seconds, result.shares = time_with_and_without(calls["reference"], case.stages)
    elif device == "cuda":
        result.seconds, result.replayed = time_on_the_gpu(calls, may_replay=benchmark.against != "the CPU")
    else:
        result.seconds = time_side_by_side(calls)
    cuda_target = CUDA_TARGETS.get(benchmark.against, CUDA_TARGET_WHEN_FUSED)
    result.misses = misses_of(result, benchmark.target if device == "cpu" else cuda_target)
    return result
