"""deform_conv2d. Its floor is a plain convolution of the same shape."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Benchmark, Call, Case, Target, with_grads
from benchmarks.runtimes import onnx_peers


def deform_conv2d(
    shape: tuple[int, int, int, int],
    filters: int,
    kernel: int,
    offset_groups: int,
    groups: int = 1,
    train: bool = False,
    scale: int = 1,
) -> Case:
    batch, channels, height, width = shape[0] * scale, *shape[1:]
    taps, pad = offset_groups * kernel**2, kernel // 2
    x, bias = torch.randn(batch, channels, height, width), torch.randn(filters)
    weight = torch.randn(filters, channels // groups, kernel, kernel) / (channels * kernel**2) ** 0.5
    offset = 2 * torch.randn(batch, 2 * taps, height, width)
    mask = torch.rand(batch, taps, height, width)

    def forward(ops: Any) -> Tensor:
        return ops.deform_conv2d(x, offset, weight, bias, padding=(pad, pad), mask=mask)

    def plain() -> Tensor:
        return torch.conv2d(x, weight, bias, padding=pad, groups=groups)

    def peers() -> dict[str, Call]:
        return onnx_peers(
            "DeformConv",
            [{"x": x, "offset": offset, "mask": mask}],
            {"weight": weight, "bias": bias},
            ["x", "weight", "offset", "bias", "mask"],
            kernel_shape=[kernel, kernel],
            pads=[pad] * 4,
            offset_group=offset_groups,
            group=groups,
        )

    if train:
        return Case(with_grads(forward, x, offset, weight, bias, mask), floor=with_grads(plain, x, weight, bias))
    return Case(forward, peers=peers, floor=plain)


def benchmark(name: str, target: Target, *sizes: Any, chart: str | None = None, **options: Any) -> Benchmark:
    return Benchmark(
        f"deform_conv2d/{name}", partial(deform_conv2d, *sizes, **options), target, memory=True, chart=chart
    )


BENCHMARKS = [
    benchmark(
        "res3", Target(best_peer=1.1, floor=1.3), (1, 128, 100, 152), 128, 3, 1, chart="deform_conv2d, 128 channels"
    ),
    benchmark("res5", Target(best_peer=1, floor=1.3), (2, 512, 25, 38), 512, 3, 1),
    benchmark("video-16-groups", Target(best_peer=2.5, floor=2.5), (1, 128, 90, 160), 64, 3, 16),
    benchmark("matting-7x7", Target(best_peer=1.3, floor=1.3), (1, 64, 64, 64), 256, 7, 1),
    benchmark("depthwise", Target(15, 3), (1, 192, 56, 56), 192, 5, 1, groups=192),
    benchmark(
        "train",
        Target(10, floor=2),
        (2, 256, 25, 38),
        256,
        3,
        1,
        train=True,
        chart="deform_conv2d, forward and backward",
    ),
]
