"""Multi-scale deformable attention, beside the grid_sample form that models fall back on."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from benchmarks.case import Benchmark, Call, Case, Target, with_grads


def attention_by_grid_sample(value: Tensor, shapes: list[tuple[int, int]], where: Tensor, weights: Tensor) -> Tensor:
    batch, _, heads, depth = value.shape
    total = torch.zeros(())
    for level, (flat, shape) in enumerate(zip(value.split([h * w for h, w in shapes], 1), shapes, strict=True)):
        maps = flat.permute(0, 2, 3, 1).reshape(batch * heads, depth, *shape)
        grid = 2 * where[:, :, :, level].transpose(1, 2).flatten(0, 1) - 1
        weight = weights[:, :, :, level].transpose(1, 2).flatten(0, 1)[:, None]
        total = total + (grid_sample(maps, grid, align_corners=False) * weight).sum(-1)
    return total.view(batch, heads * depth, -1).transpose(1, 2).contiguous()


def ms_deform_attn(side: int, levels: int, queries: int, *, train: bool = False, scale: int = 1) -> Case:
    shapes = [(side >> level, side >> level) for level in range(levels)]
    value = torch.randn(scale, sum(h * w for h, w in shapes), 8, 32)
    where = torch.rand(scale, queries, 1, 1, 1, 2) + 0.05 * torch.randn(scale, queries, 8, levels, 4, 2)
    where = ((where * 1024).floor() + 0.5) / 1024  # off the pixel centres, where the gradient jumps
    weights = torch.randn(scale, queries, 8, levels * 4).softmax(-1).view(scale, queries, 8, levels, 4)
    shape_tensor = torch.tensor(shapes)

    def forward(function: Callable[..., Tensor], level_shapes: object) -> Tensor:
        return function(value, level_shapes, where, weights)

    step = with_grads(forward, value, where, weights) if train else forward

    def peers() -> dict[str, Call]:
        compiled = torch.compile(attention_by_grid_sample, dynamic=False)
        return {"torch.compile": lambda: step(compiled, shapes)}

    operands = [tensor.detach() for tensor in (value, where, weights)]
    gradients = [torch.empty_like(tensor) for tensor in operands if train]

    def traffic() -> object:
        return list(map(Tensor.copy_, gradients, operands) if train else map(Tensor.sum, operands))

    return Case(
        lambda ops: step(ops.ms_deform_attn, shape_tensor),
        lambda: step(attention_by_grid_sample, shapes),
        peers,
        traffic,
    )


def benchmark(name: str, best_peer: float, *sizes: int, train: bool = False, chart: str | None = None) -> Benchmark:
    build = partial(ms_deform_attn, *sizes, train=train)
    return Benchmark(f"ms_deform_attn/{name}", build, Target(best_peer=best_peer), against="grid_sample", chart=chart)


BENCHMARKS = [
    benchmark("encoder", 8, 64, 4, 5440, chart="ms_deform_attn, 5,440 queries"),
    benchmark("decoder", 5, 80, 3, 300),
    benchmark("train", 6, 64, 4, 5440, train=True),
]
