"""Resizing, assembling and pasting masks, and the operators for training, beside the plain torch that models use."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, grid_sample, interpolate

from benchmarks.case import Benchmark, Case, Peer, Target, with_grads
from scenes.boxes import random_boxes

MOST_FLIPS = 2e-5  # the share of pixels that may lie within rounding of a decision


def few_flip(ours: Tensor, expected: Tensor) -> str | None:
    flips = int((ours != expected).sum())
    return None if flips <= MOST_FLIPS * expected.numel() else f"{flips} pixels differ"


def resized(maps: Tensor, size: tuple[int, int]) -> Tensor:
    return interpolate(maps[None], size, mode="bilinear")[0]


def smooth(count: int, side: int) -> Tensor:
    """Maps that vary over about eight pixels, as a network's do."""
    return interpolate(torch.randn(1, count, side // 8, side // 8), (side, side), mode="bicubic")[0]


def in_boxes(boxes: Tensor, side: int) -> Tensor:
    pixels = torch.arange(side)
    inside = (pixels >= boxes[:, :2, None]) & (pixels < boxes[:, 2:, None])
    return inside[:, 0, None] & inside[:, 1, :, None]


def segment_anything(logits: Tensor) -> Tensor:
    return resized(resized(logits, (1024, 1024))[:, :768], (480, 640))


SAM_ROUTE = {"size": (480, 640), "via": (1024, 1024), "crop": (0, 0, 768, 1024)}


def resize(scale: int = 1) -> Case:
    logits, result = 10 * smooth(64 * scale, 256), torch.empty(64 * scale, 480, 640, dtype=torch.bool)
    return Case(
        lambda ops: ops.resize_masks(logits, **SAM_ROUTE),
        lambda: segment_anything(logits) > 0,
        floor=result.zero_,
        check=few_flip,
    )


def stability(scale: int = 1) -> Case:
    logits = 10 * smooth(64 * scale, 256)

    def plain() -> Tensor:
        values = segment_anything(logits)
        return (values > 1).sum((1, 2)) / (values > -1).sum((1, 2))

    return Case(lambda ops: ops.mask_stability(logits, **SAM_ROUTE), plain, floor=logits.sum)


def assemble(scale: int = 1) -> Case:
    count, size = 100 * scale, (640, 640)
    prototypes, coefficients, boxes = smooth(32, 160), torch.randn(count, 32), random_boxes(count, *size, (16, 400))
    return Case(
        lambda ops: ops.assemble_masks(prototypes, coefficients, boxes, size),
        lambda: (resized(torch.tensordot(coefficients, prototypes, 1), size) > 0) & in_boxes(boxes, 640),
        floor=torch.empty(count, *size, dtype=torch.bool).zero_,
        check=few_flip,
    )


def argmax(scale: int = 1) -> Case:
    scores, size = smooth(150, 128), (512 * scale, 512)
    return Case(
        lambda ops: ops.resize_argmax(scores, size),
        lambda: resized(scores, size).argmax(0),
        lambda: {"max": Peer(lambda: resized(scores, size).max(0).indices, few_flip)},
        scores.sum,
        few_flip,
    )


def paste(scale: int = 1) -> Case:
    from torchvision.models.detection.roi_heads import paste_masks_in_image

    count, size = 100 * scale, (480, 640)
    masks, boxes = (4 * smooth(count, 28)).sigmoid(), random_boxes(count, *size, (16, 500))
    return Case(
        lambda ops: ops.paste_masks(masks, boxes, size, aligned=False),
        lambda: paste_masks_in_image(masks[:, None], boxes, size)[:, 0] >= 0.5,
        floor=torch.empty(count, *size, dtype=torch.bool).zero_,
        check=few_flip,
    )


def loss(scale: int = 1) -> Case:
    count = 300 * scale
    prototypes, coefficients, boxes = smooth(32, 160), torch.randn(count, 32), random_boxes(count, 160, 160, (4, 96))
    targets = (smooth(count, 160) > 0).float()
    step = with_grads(lambda function: function(prototypes, coefficients, boxes, targets), prototypes, coefficients)

    def plain(prototypes: Tensor, coefficients: Tensor, boxes: Tensor, targets: Tensor) -> Tensor:
        logits = torch.tensordot(coefficients, prototypes, 1)
        return (binary_cross_entropy_with_logits(logits, targets, reduction="none") * in_boxes(boxes, 160)).sum((1, 2))

    return Case(lambda ops: step(ops.assembled_mask_loss), lambda: step(plain))


def point_sample(images: int, channels: int, side: int, count: int, scale: int = 1) -> Case:
    maps, points = torch.randn(images * scale, channels, side, side), torch.rand(images * scale, count, 2)
    step = with_grads(lambda function: function(maps, points), maps)

    def plain(maps: Tensor, points: Tensor) -> Tensor:
        return grid_sample(maps, 2 * points[:, :, None] - 1, align_corners=False)[..., 0]

    return Case(lambda ops: step(ops.point_sample), lambda: step(plain))


def beside_torch(name: str, build: Callable[..., Case], target: Target, chart: str | None = None) -> Benchmark:
    return Benchmark(name, build, target, against="torch", memory=True, chart=chart)


BENCHMARKS = [
    beside_torch("resize_masks/sam", resize, Target(20), "resize_masks, 64 from Segment Anything"),
    beside_torch("mask_stability/sam", stability, Target(40)),
    beside_torch("assemble_masks/yolo", assemble, Target(7)),
    beside_torch("resize_argmax/150-classes", argmax, Target(best_peer=25), "resize_argmax, 150 classes"),
    Benchmark("paste_masks/mask-rcnn", paste, Target(8), memory=True),
    beside_torch("assembled_mask_loss/train", loss, Target(20)),
    beside_torch("point_sample/train", partial(point_sample, 100, 1, 96, 12_544), Target(2.5)),
    beside_torch("point_sample/train-features", partial(point_sample, 2, 256, 96, 4096), Target()),
]
