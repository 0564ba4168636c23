"""deform_conv2d. Its floor is a plain convolution of the same shape."""

from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

import mylib
from benchmarks.case import Benchmark, Call, Case, Target, difference, with_grads
from benchmarks.runtimes import onnx_peers


def operands(shape: tuple[int, ...], filters: int, kernel: int, offset_groups: int, groups: int = 1) -> list[Tensor]:
    batch, channels, height, width = shape
    taps = offset_groups * kernel**2
    x, bias = torch.randn(shape), torch.randn(filters)
    weight = torch.randn(filters, channels // groups, kernel, kernel) / (channels * kernel**2) ** 0.5
    offset = 2 * torch.randn(batch, 2 * taps, height, width)
    return [x, offset, weight, bias, torch.rand(batch, taps, height, width)]


def convolve(ops: Any, x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    pad = weight.shape[-1] // 2
    return ops.deform_conv2d(x, offset, weight, bias, padding=(pad, pad), mask=mask)


def deform_conv2d(
    shape: tuple[int, int, int, int],
    filters: int,
    kernel: int,
    offset_groups: int,
    groups: int = 1,
    train: bool = False,
    layout: torch.memory_format = torch.contiguous_format,
    scale: int = 1,
) -> Case:
    x, offset, weight, bias, mask = operands((shape[0] * scale, *shape[1:]), filters, kernel, offset_groups, groups)
    x, pad = x.contiguous(memory_format=layout), kernel // 2

    def forward(ops: Any) -> Tensor:
        return convolve(ops, x, offset, weight, bias, mask)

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


def in_bfloat16(*sizes: Any) -> Case:
    """torchvision runs in float32 on the same values, and the floor is mylib in float32."""
    narrow = [tensor.bfloat16() for tensor in operands(*sizes)]
    wide = [tensor.float() for tensor in narrow]
    return Case(
        lambda ops: convolve(ops, *narrow),
        reference=lambda: convolve(torchvision.ops, *wide),
        floor=lambda: convolve(mylib.ops, *wide),
        check=lambda ours, expected: difference(ours, expected.bfloat16()),
    )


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
    benchmark("channels-last", Target(5, floor=1.3), (1, 128, 100, 152), 128, 3, 1, layout=torch.channels_last),
    benchmark("32-groups", Target(5), (2, 128, 28, 28), 128, 3, 1, groups=32),
    benchmark("32-groups-train", Target(5), (2, 128, 28, 28), 128, 3, 1, groups=32, train=True),
    benchmark("depthwise-own-offsets", Target(5), (1, 32, 56, 56), 32, 3, 32, groups=32),
    benchmark("rgb", Target(5), (2, 3, 128, 128), 16, 3, 1),
    benchmark("rgb-train", Target(5), (2, 3, 128, 128), 16, 3, 1, train=True),
    benchmark("one-channel", Target(5), (2, 1, 128, 128), 1, 3, 1),
    benchmark("odd-sizes", Target(5), (1, 37, 41, 53), 29, 3, 1),
    benchmark("batch-16", Target(1, floor=1.3), (16, 256, 7, 7), 256, 3, 1),
    Benchmark("deform_conv2d/res3-bfloat16", partial(in_bfloat16, (1, 128, 100, 152), 128, 3, 1), Target(floor=1.2)),
    Benchmark("deform_conv2d/res5-bfloat16", partial(in_bfloat16, (2, 512, 25, 38), 512, 3, 1), Target(floor=1.2)),
]
