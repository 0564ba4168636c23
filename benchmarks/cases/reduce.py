"""reduce_max, beside torch.amax. reduce_min is the same code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Benchmark, Call, Case, Target, with_grads
from benchmarks.runtimes import onnx_peers


def reduce_max(shape: tuple[int, ...], dim: tuple[int, ...], *, train: bool = False, scale: int = 1) -> Case:
    x = torch.randn(shape[0] * scale, *shape[1:]).mul(8).round()  # coarse values, so that maxima tie

    def forward(function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    step = with_grads(forward, x) if train else forward

    gradient = torch.empty_like(x) if train else None

    def traffic() -> object:
        return x.sum() if gradient is None else (x.detach().sum(), gradient.copy_(x.detach()))

    def peers() -> dict[str, Call]:
        compiled = torch.compile(lambda t: torch.amax(t, dim), dynamic=False)
        calls: dict[str, Call] = {"torch.compile": lambda: step(compiled)}
        if not train:
            calls |= onnx_peers("ReduceMax", [{"x": x}], {"axes": torch.tensor(dim)}, ["x", "axes"], keepdims=0)
        return calls

    return Case(
        lambda ops: step(lambda t: ops.reduce_max(t, dim)), lambda: step(lambda t: torch.amax(t, dim)), peers, traffic
    )


def benchmark(name: str, best_peer: float, *sizes: Any, train: bool = False, chart: str | None = None) -> Benchmark:
    build = partial(reduce_max, *sizes, train=train)
    return Benchmark(f"reduce_max/{name}", build, Target(best_peer=best_peer), against="torch.amax", chart=chart)


BENCHMARKS = [
    benchmark("spatial", 0.95, (8, 256, 56, 56), (2, 3)),  # amax already runs at memory speed here
    benchmark("channels", 1.3, (8, 256, 56, 56), (1,)),
    benchmark("short-rows", 2, (400_000, 5), (1,)),
    benchmark("train-spatial", 4, (8, 256, 56, 56), (2, 3), train=True, chart="reduce_max, forward and backward"),
    benchmark("train-points", 2.5, (32, 1024, 256), (1,), train=True),
]
