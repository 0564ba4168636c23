"""The RoI operators and the feature-pyramid pooler."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Benchmark, Call, Case, Target, with_grads
from benchmarks.runtimes import onnx_peers
from scenes.boxes import random_boxes, rois


def traffic(maps: list[Tensor], needed: int, output_size: int, train: bool) -> Call:
    """Reads as many elements of the maps as the boxes need, and writes the output. A backward does the reverse."""
    total = sum(x.numel() for x in maps)
    read = [x.detach().as_strided([x.numel() * min(needed, total) // total], [1]) for x in maps]
    output, gradients = maps[0].new_empty(output_size), [torch.empty_like(x) for x in maps if train]

    def move() -> object:
        moved = [x.sum() for x in read], output.zero_()
        return (output.sum(), [gradient.zero_() for gradient in gradients]) if train else moved

    return move


def pooling(
    op: str,
    shape: tuple[int, int, int, int],
    count: int,
    side: tuple[float, float],
    size: int,
    *extra: Any,
    channels_last: bool = False,
    train: bool = False,
    scale: int = 1,
) -> Case:
    x = torch.randn(shape[0] * scale, *shape[1:])
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    regions, spatial_scale = rois(count * scale, len(x), side), shape[2] / 800
    if op == "ps_roi_pool":  # keeps clear of the last row and column, where torchvision's gradient is wrong
        regions[:, 1:] *= 0.94
    channels = shape[1] // size**2 if op.startswith("ps_") else shape[1]

    def forward(ops: Any) -> Tensor:
        return getattr(ops, op)(x, regions, size, spatial_scale, *extra)

    output_size = len(regions) * channels * size**2
    needed = channels * int(((regions[:, 3:] - regions[:, 1:3]) * spatial_scale).prod(1).sum())
    if "align" in op and extra[0] > 0:
        needed = min(needed, output_size * 4 * extra[0] ** 2)  # four pixels for each sample

    def peers() -> dict[str, Call]:
        if op != "roi_align" or train or channels_last:
            return {}
        return onnx_peers(
            "RoiAlign",
            [{"x": x, "rois": regions[:, 1:], "index": regions[:, 0].long()}],
            {},
            ["x", "rois", "index"],
            output_height=size,
            output_width=size,
            spatial_scale=spatial_scale,
            sampling_ratio=max(0, extra[0]),
            coordinate_transformation_mode="half_pixel",
        )

    return Case(
        with_grads(forward, x) if train else forward, peers=peers, floor=traffic([x], needed, output_size, train)
    )


def pyramid(count: int, size: int, train: bool = False, scale: int = 1) -> Case:
    maps = {str(level): torch.randn(scale, 256, 200 >> level, 304 >> level) for level in range(4)}
    boxes = [random_boxes(count, 800, 1216, (24, 700)) for _ in range(scale)]

    def forward(ops: Any) -> Tensor:
        return ops.MultiScaleRoIAlign(list(maps), size, 2)(maps, boxes, [(800, 1216)] * scale)

    output_size = count * scale * 256 * size**2
    floor = traffic(list(maps.values()), 16 * output_size, output_size, train)
    return Case(with_grads(forward, *maps.values()) if train else forward, floor=floor)


P2, P3, C4, SCORE_MAPS = (1, 256, 200, 304), (2, 256, 100, 152), (1, 512, 50, 76), (1, 1029, 50, 76)
box_head = partial(pooling, "roi_align", P2, 1000, (16, 112), 7, 2, True)
ps_roi_align = partial(pooling, "ps_roi_align", SCORE_MAPS, 300, (32, 700), 7, 2)
ps_roi_pool = partial(pooling, "ps_roi_pool", SCORE_MAPS, 300, (32, 700), 7)

BENCHMARKS = [
    Benchmark("roi_align/box-head", box_head, Target(16, 8), memory=True, chart="roi_align, 1,000 RoIs"),
    Benchmark("roi_align/box-head-nhwc", partial(box_head, channels_last=True), Target(25)),
    Benchmark("roi_align/mask-head", partial(pooling, "roi_align", P3, 100, (64, 224), 14, 2, True), Target(28, 10)),
    Benchmark("roi_align/adaptive", partial(pooling, "roi_align", C4, 300, (32, 700), 7, -1, True), Target(30, 8)),
    Benchmark(
        "roi_align/rgb-crops",
        partial(pooling, "roi_align", (1, 3, 800, 1216), 200, (32, 400), 64, 2, True),
        Target(28, 3.5),
    ),
    Benchmark(
        "roi_align/train",
        partial(pooling, "roi_align", P3, 512, (64, 224), 7, 2, True, train=True),
        Target(33),
        chart="roi_align, forward and backward",
    ),
    Benchmark(
        "roi_pool/c4", partial(pooling, "roi_pool", C4, 300, (32, 700), 7), Target(32), chart="roi_pool, 300 RoIs"
    ),
    Benchmark("roi_pool/train", partial(pooling, "roi_pool", C4, 128, (32, 700), 7, train=True), Target(18)),
    Benchmark("ps_roi_align/rfcn", ps_roi_align, Target(18), chart="ps_roi_align, 300 RoIs"),
    Benchmark("ps_roi_align/train", partial(ps_roi_align, train=True), Target(18)),
    Benchmark("ps_roi_pool/rfcn", ps_roi_pool, Target(13)),
    Benchmark("ps_roi_pool/train", partial(ps_roi_pool, train=True), Target(10)),
    Benchmark("pyramid/box-head", partial(pyramid, 1000, 7), Target(12), chart="MultiScaleRoIAlign, 1,000 RoIs"),
    Benchmark("pyramid/train", partial(pyramid, 512, 7, train=True), Target(24)),
]
