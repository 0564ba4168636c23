"""Random calls of the operators on feature maps."""

import math
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from benchmarks.cases.deform_conv2d import convolve, operands
from benchmarks.cases.ms_deform_attn import attention_by_grid_sample
from benchmarks.shapes.boxes import turned
from benchmarks.shapes.dice import Dice, Draws, Trial, afford, in_full_precision
from mylib import ops
from scenes.boxes import random_boxes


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


def turned_crops(image: Tensor, boxes: Tensor, size: int, ratio: int) -> Tensor:
    """roi_align_rotated of one image in plain torch, but for how its edge is padded."""
    _, channels, height, width = image.shape
    x, y, box_width, box_height, angle = boxes.to(image.dtype).unbind(1)
    cos, sin, side = angle.deg2rad().cos(), angle.deg2rad().sin(), size * ratio
    across = torch.stack([box_width * cos, box_height * sin, 2 * x - width], 1) / width
    down = torch.stack([-box_width * sin, box_height * cos, 2 * y - height], 1) / height
    grid = affine_grid(torch.stack([across, down], 1), [len(boxes), channels, side, side], align_corners=False)
    samples = grid_sample(image, grid.view(1, -1, side, 2), align_corners=False)
    return avg_pool2d(samples, ratio).reshape(channels, len(boxes), size, size).transpose(0, 1)


def roi_align_rotated(dice: Dice) -> Trial:
    channels, height, width, size = dice.size(512), dice.size(800, 2), dice.size(800, 2), dice.size(64)
    count, side, ratio = dice.size(30_000), dice.size(max(height, width)), dice.choice([1, 2, 2, 4])
    afford(channels * height * width, count * channels * (size * ratio) ** 2)
    input, boxes = dice.image(1, channels, height, width), turned(random_boxes(count, height, width, (side / 2, side)))
    return dice.trial(
        f"{count} boxes of side {side} to {size}, ratio {ratio}",
        lambda image: ops.roi_align_rotated(image, [boxes], size, 1.0, ratio),
        in_full_precision(lambda image: turned_crops(image, boxes, size, ratio)),
        input,
    )


def multiscale_roi_align(dice: Dice) -> Trial:
    images, channels, height, width = dice.size(8), dice.size(512), 32 * dice.size(40), 32 * dice.size(40)
    count, side, size, ratio = dice.size(3000), dice.size(max(height, width), 8), dice.size(28), dice.choice([1, 2, 4])
    afford(images * channels * height * width / 16, images * count * channels * (size * ratio) ** 2)
    finest = dice.image(images, channels, height // 4, width // 4)
    maps = [avg_pool2d(finest, 1 << level) for level in range(dice.randint(2, 4))]
    boxes = [random_boxes(count, height, width, (side / 8, side)) for _ in range(images)]
    boxes = [part.to(torch.promote_types(finest.dtype, torch.float32)) for part in boxes]
    names = [str(level) for level in range(len(maps))]

    def pool(pooler: Any, *levels: Tensor) -> Tensor:
        result: Tensor = pooler(dict(zip(names, levels, strict=True)), boxes, [(height, width)] * images)
        return result

    ours, theirs = (partial(pool, library.MultiScaleRoIAlign(names, size, ratio)) for library in (ops, torchvision.ops))
    text = f"{len(maps)} levels, {count} boxes an image of side {side} to {size}, ratio {ratio}"
    return dice.trial(text, ours, in_full_precision(theirs), *maps)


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


def point_sample(dice: Dice) -> Trial:
    images, channels, height, width, count = (
        dice.size(200),
        dice.size(256),
        dice.size(400),
        dice.size(400),
        dice.size(20_000),
    )
    afford(images * channels * height * width, images * channels * count)
    input = dice.image(images, channels, height, width)
    points = torch.rand(images, count, 2, dtype=torch.promote_types(input.dtype, torch.float32))
    plain = in_full_precision(lambda maps: grid_sample(maps, 2 * points[:, :, None] - 1, align_corners=False)[..., 0])
    return dice.trial(f"{count} points", lambda maps: ops.point_sample(maps, points), plain, input)


DRAWS: Draws = {
    **{name: partial(pooling, name) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
    **{draw.__name__: draw for draw in (roi_align_rotated, multiscale_roi_align)},
    **{draw.__name__: draw for draw in (deform_conv2d, ms_deform_attn, point_sample, reduce_max)},
}
