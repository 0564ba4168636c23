"""RoI shapes away from the usual ones, none of which may be slower than torchvision, and rotated boxes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision

from benchmarks.case import Benchmark, Case, Target, difference
from benchmarks.cases.roi import C4, P2, SCORE_MAPS, pooling
from mylib import ops as upright
from scenes.boxes import rois


def bfloat16() -> Case:
    """torchvision has no bfloat16 kernel, so it gets float32."""
    x, regions = torch.randn(P2).bfloat16(), rois(1000, 1, (16, 112))
    wide = x.float()
    return Case(
        lambda ops: ops.roi_align(x, regions, 7, 0.25, 2, True),
        reference=lambda: torchvision.ops.roi_align(wide, regions, 7, 0.25, 2, True),
        check=lambda ours, expected: difference(ours, expected.bfloat16()),
    )


def rotated(shape: tuple[int, int, int, int], count: int, side: tuple[float, float], size: int, angle: float) -> Case:
    """Beside mylib's roi_align. A whole turn has the same result, but takes the path of any other angle."""
    x, regions, scale = torch.randn(shape), rois(count, shape[0], side), shape[2] / 800
    index, low, high = regions.split([1, 2, 2], 1)
    turned = torch.cat([index, (low + high) / 2, high - low, torch.full_like(index, angle)], 1)

    def run(ops: Any) -> torch.Tensor:
        return ops.roi_align_rotated(x, turned, size, scale, 2)

    return Case(run, reference=lambda: upright.roi_align(x, regions, size, scale, 2, True))


ODD_SHAPES: dict[str, Callable[[], Case]] = {
    "roi_align/8-boxes": partial(pooling, "roi_align", (1, 4, 16, 16), 8, (100, 600), 2, 2, True),
    "roi_align/10k-points": partial(pooling, "roi_align", (1, 1, 400, 608), 10_000, (6, 10), 1, 1, True),
    "roi_align/one-box": partial(pooling, "roi_align", P2, 1, (16, 112), 7, 2, True),
    "roi_align/one-wide-box": partial(pooling, "roi_align", P2, 1, (700, 800), 7, 2, True),
    "roi_align/wide-boxes": partial(pooling, "roi_align", P2, 200, (100, 600), 7, 2, True),
    "roi_align/37-channels-batch-16": partial(pooling, "roi_align", (16, 37, 50, 76), 512, (32, 400), 7, 2, True),
    "roi_align/masks": partial(pooling, "roi_align", (16, 1, 800, 1216), 64, (32, 400), 28, -1, True),
    "roi_align/rgb-nhwc": partial(
        pooling, "roi_align", (1, 3, 800, 1216), 50, (32, 400), 64, 2, True, channels_last=True
    ),
    "roi_align/7x7-map-train": partial(pooling, "roi_align", (16, 512, 7, 7), 32, (200, 700), 3, 2, True, train=True),
    "roi_align/bfloat16": bfloat16,
    "roi_pool/one-box": partial(pooling, "roi_pool", C4, 1, (32, 700), 7),
    "roi_pool/nhwc-train": partial(pooling, "roi_pool", C4, 64, (32, 700), 7, channels_last=True, train=True),
    "ps_roi_align/nhwc": partial(pooling, "ps_roi_align", SCORE_MAPS, 300, (32, 700), 7, 2, channels_last=True),
    "ps_roi_pool/one-box": partial(pooling, "ps_roi_pool", SCORE_MAPS, 1, (32, 700), 7),
    "ps_roi_pool/two-classes": partial(pooling, "ps_roi_pool", (1, 98, 50, 76), 300, (32, 700), 7),
}
ROTATED = {
    "roi_align_rotated/angle-0": (partial(rotated, P2, 1000, (16, 112), 7, 0), Target(1 / 3)),
    "roi_align_rotated/turned": (partial(rotated, P2, 1000, (16, 112), 7, 360), Target(1 / 3)),
    "roi_align_rotated/turned-rgb": (partial(rotated, (1, 3, 800, 1216), 200, (32, 400), 64, 360), Target()),
}

BENCHMARKS = [
    *(Benchmark(name, build, Target(1)) for name, build in ODD_SHAPES.items()),
    *(Benchmark(name, build, target, against="roi_align") for name, (build, target) in ROTATED.items()),
]
