"""One random call of each operator. To add an operator, write a function of a `Dice` and list it in `DRAWS`."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

from benchmarks.case import Call, with_grads
from benchmarks.cases.deform_conv2d import convolve, operands
from benchmarks.cases.ms_deform_attn import attention_by_grid_sample
from benchmarks.inputs import detections, random_boxes
from mylib import ops

MOST_WORK = 3e6  # in values read, so that a reference takes milliseconds


@dataclass(frozen=True)
class Trial:
    description: str
    ours: Call
    reference: Call


class TooLargeError(Exception):
    """The sizes drawn so far would take too long."""


class Dice(random.Random):
    def size(self, most: int, least: int = 1) -> int:
        """Each order of magnitude is as likely as the next."""
        return int(math.exp(self.uniform(math.log(least), math.log(most + 1))))

    def dtype(self) -> torch.dtype:
        return self.choice([torch.float32] * 3 + [torch.float64, torch.float16, torch.bfloat16])

    def image(self, *shape: int) -> Tensor:
        layout = self.choice([torch.contiguous_format, torch.contiguous_format, torch.channels_last])
        return torch.randn(shape).to(self.dtype(), memory_format=layout)

    def trial(self, text: str, ours: Callable[..., Tensor], reference: Callable[..., Tensor], *data: Tensor) -> Trial:
        """Both functions take `data`. One trial in three includes its gradients."""
        calls: list[Callable[..., Any]] = [ours, reference]
        if data[0].is_floating_point() and self.random() < 1 / 3:
            calls, text = [with_grads(call, *data) for call in calls], f"{text}, with gradients"
        return Trial(f"{describe(data[0])}, {text}", partial(calls[0], *data), partial(calls[1], *data))


def afford(*amounts: float) -> None:
    if max(amounts) > MOST_WORK:
        raise TooLargeError


def describe(tensor: Tensor) -> str:
    return (
        f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{'' if tensor.is_contiguous() else ' permuted'}"
    )


def in_full_precision(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a reference that has no kernel for half precision, or a slow one."""

    def widening(*tensors: Tensor) -> Tensor:
        if tensors[0].element_size() > 2:
            return function(*tensors)
        return function(*(tensor.float() for tensor in tensors)).to(tensors[0].dtype)

    return widening


def pooling(name: str, dice: Dice) -> Trial:
    size = (dice.size(14 if name.startswith("ps_") else 64),) * 2
    size = (size[0], dice.size(14)) if dice.random() < 0.3 else size
    images, channels, height, width = dice.size(8), dice.size(512), dice.size(800, 2), dice.size(800, 2)
    count, side, ratio = dice.size(30_000), dice.size(max(height, width)), dice.choice([-1, 1, 2, 2, 4])
    options = [ratio] if "align" in name else []
    planes = channels * (math.prod(size) if name.startswith("ps_") else 1)
    reads = math.prod(size) * ratio**2 if options and ratio > 0 else (side + size[0]) * (side + size[1])
    afford(images * planes * height * width, count * channels * reads)
    input = dice.image(images, planes, height, width)
    index = torch.randint(images, (count, 1))
    boxes = torch.cat([index, random_boxes(count, height, width, (side / 2, side))], 1)
    boxes = boxes.to(torch.promote_types(input.dtype, torch.float32))

    def pool(library: Any, features: Tensor) -> Tensor:
        result: Tensor = getattr(library, name)(features, boxes, size, 1.0, *options)
        return result

    text = f"{count} boxes of side {side} to {size}" + (f", ratio {ratio}" if options else "")
    return dice.trial(text, partial(pool, ops), in_full_precision(partial(pool, torchvision.ops)), input)


def deform_conv2d(dice: Dice) -> Trial:
    groups, offset_groups, kernel = dice.choice([1, 1, dice.size(32)]), dice.size(4), dice.choice([1, 3, 3, 5, 7])
    channels, filters = math.lcm(groups, offset_groups) * dice.size(256), groups * dice.size(256)
    shape = (dice.size(16), channels, dice.size(200), dice.size(200))
    samples = math.prod(shape) * kernel**2
    afford(4 * samples, samples * filters / groups / 50, filters * channels / groups * kernel**2)
    input = dice.image(*shape)
    others = [tensor.to(input.dtype) for tensor in operands(shape, filters, kernel, offset_groups, groups)[1:]]
    text = f"{filters} filters of side {kernel}, {groups} groups, {offset_groups} offset groups"
    reference = in_full_precision(partial(convolve, torchvision.ops))
    return dice.trial(text, partial(convolve, ops), reference, input, *others)


def ms_deform_attn(dice: Dice) -> Trial:
    images, heads, depth, queries, points = dice.size(4), dice.size(16), dice.size(128), dice.size(5000), dice.size(8)
    height, width = dice.size(160), dice.size(160)
    shapes = [(-(-height >> level), -(-width >> level)) for level in range(dice.size(4))]
    pixels = sum(map(math.prod, shapes))
    afford(images * heads * depth * max(pixels, queries * len(shapes) * points))
    value, table = torch.randn(images, pixels, heads, depth).to(dice.dtype()), torch.tensor(shapes)
    where = torch.rand(images, queries, heads, len(shapes), points, 2).to(value.dtype)
    return dice.trial(
        f"{queries} queries, {len(shapes)} levels, {points} points",
        lambda value, *samples: ops.ms_deform_attn(value, table, *samples),
        in_full_precision(lambda value, *samples: attention_by_grid_sample(value, shapes, *samples)),
        value,
        where,
        torch.rand_like(where[..., 0]),
    )


def reduce_max(dice: Dice) -> Trial:
    rank = dice.randint(1, 5)
    shape = [dice.size(round(1e8 ** (1 / rank))) for _ in range(rank)]
    afford(math.prod(shape))
    dtype = dice.choice([dice.dtype()] * 4 + [torch.uint8, torch.int32, torch.int64])
    order = dice.sample(range(rank), rank) if dice.random() < 0.3 else list(range(rank))
    input = torch.randn(shape).mul(20).abs().to(dtype).permute(order)
    dims = sorted(dice.sample(range(rank), dice.randint(1, rank)))
    return dice.trial(f"over {dims}", lambda x: ops.reduce_max(x, dims), lambda x: torch.amax(x, dims), input)


def scene(dice: Dice, most: int) -> tuple[Tensor, Tensor, str]:
    count, canvas, side = dice.size(most), dice.size(20_000, 50), dice.size(400, 2)
    objects, dtype = dice.size(count), dice.choice([torch.float32, torch.float32, torch.float64])
    boxes, scores, _ = detections(count, objects, canvas, (side / dice.size(30), side))
    return (
        boxes.to(dtype),
        scores.to(dtype),
        f"{describe(boxes.to(dtype))} on {objects} objects up to {side} in {canvas}",
    )


def on_both(name: str, text: str, *arguments: Any) -> Trial:
    return Trial(text, partial(getattr(ops, name), *arguments), partial(getattr(torchvision.ops, name), *arguments))


def nms(dice: Dice) -> Trial:
    boxes, scores, text = scene(dice, 3000)
    threshold = dice.choice([0, 0.1, 0.5, 0.7, 0.95])
    return on_both("nms", f"{text}, IoU {threshold}", boxes, scores, threshold)


def batched_nms(dice: Dice) -> Trial:
    boxes, scores, text = scene(dice, 3000)
    classes = dice.size(200)
    return on_both(
        "batched_nms", f"{text}, {classes} classes", boxes, scores, torch.randint(classes, scores.shape), 0.5
    )


def multiclass_nms(dice: Dice) -> Trial:
    boxes, _, text = scene(dice, 20_000)
    images, classes, most, share = dice.size(8), dice.size(200), dice.size(1000), 1 / dice.size(10_000)
    pairs = images * len(boxes) * classes
    afford(pairs, 1000 * pairs * share)
    boxes, scores = boxes.expand(images, -1, -1), torch.rand(images, len(boxes), classes, dtype=boxes.dtype)

    def by_torchvision() -> Sequence[Tensor]:
        found = [(image, *torch.nonzero(scores[image] > 1 - share, as_tuple=True)) for image in range(images)]
        return [
            torchvision.ops.batched_nms(boxes[i, row], scores[i, row, label], label, 0.5)[:most]
            for i, row, label in found
        ]

    text = f"{images} times {text}, {classes} classes, {share:.2%} pass, {most} kept"
    return Trial(text, partial(ops.multiclass_nms, boxes, scores, 0.5, 1 - share, most), by_torchvision)


def box_iou_rotated(dice: Dice) -> Trial:
    (first, _, text), (second, _, other) = scene(dice, 3000), scene(dice, 3000)
    afford(100 * len(first) * len(second))
    pair = [
        torch.cat([torchvision.ops.box_convert(boxes.float(), "xyxy", "cxcywh"), 180 * torch.rand(len(boxes), 1)], 1)
        for boxes in (first, second)
    ]
    reference = partial(torchvision.ops.box_iou, *pair, fmt="cxcywhr")
    return Trial(f"{text}; {other}", partial(ops.box_iou_rotated, *pair), reference)


DRAWS: dict[str, Callable[[Dice], Trial]] = {
    **{name: partial(pooling, name) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
    **{draw.__name__: draw for draw in (deform_conv2d, ms_deform_attn, reduce_max, nms, batched_nms, multiclass_nms)},
}
if hasattr(torch.ops.torchvision, "box_iou_rotated"):  # 0.26 has none
    DRAWS["box_iou_rotated"] = box_iou_rotated


def trial_of(operator: str, seed: int) -> Trial:
    dice = Dice(seed)
    torch.manual_seed(seed)
    while True:
        try:
            return DRAWS[operator](dice)
        except TooLargeError:
            continue
