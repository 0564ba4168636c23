"""Tensors of more than 2³¹ elements. The last image lies wholly beyond that offset, and must act as it does alone."""

import contextlib
import math
import mmap
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import difference
from benchmarks.scale import Row
from mylib import ops

HEADING = ["Case", "Elements", "Seconds"]
DTYPE = torch.bfloat16  # 4.3 GB a tensor
MAP = (196, 256, 256)
BOXES = torch.tensor([[3.5, 8, 90, 120], [100, 120, 250, 254]])


def untouched_zeros(*shape: int) -> Tensor:
    """Takes no memory until it is written."""
    pages = mmap.mmap(-1, math.prod(shape) * DTYPE.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel may lack huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=DTYPE).view(shape)


def huge_input(call: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> Row:
    """`call` maps a batch to what it makes of the last image."""
    batch = untouched_zeros(2**31 // math.prod(shape) + 2, *shape)
    batch[-1] = torch.randn(shape)
    start, outcomes = time.perf_counter(), []
    for images in (batch.requires_grad_(), batch.detach()[-1:].clone().requires_grad_()):
        result = call(images)
        (gradient,) = torch.autograd.grad(result.sum(), images)
        outcomes.append((result.detach(), gradient[-1].clone()))
    return Row([f"{batch.numel():,}", f"{time.perf_counter() - start:.1f}"], difference(*outcomes))


def huge_output() -> Row:
    image, boxes = torch.randn(1, 256, 32, 32).to(DTYPE).requires_grad_(), BOXES / 8
    start, count = time.perf_counter(), 2**31 // (256 * 14 * 14) + 3
    pooled = ops.roi_align(image, [torch.cat([boxes[:1].expand(count - 1, 4), boxes[1:]])], 14)
    upstream = untouched_zeros(*pooled.shape)
    upstream[-1] = 1
    alone = ops.roi_align(image, [boxes[1:]], 14)
    ours = pooled[-1:].detach(), *torch.autograd.grad(pooled, image, upstream)
    fault = difference(ours, (alone.detach(), *torch.autograd.grad(alone.sum(), image)))
    return Row([f"{pooled.numel():,}", f"{time.perf_counter() - start:.1f}"], fault)


def pool(name: str, boxes: Tensor, images: Tensor) -> Tensor:
    return getattr(ops, name)(images, [boxes[:0]] * (len(images) - 1) + [boxes], 7)


def pool_pyramid(images: Tensor) -> Tensor:
    pooler = ops.MultiScaleRoIAlign(["fine", "coarse"], 7, 2, scales=[0.25, 0.125])
    maps = {"fine": images, "coarse": images.new_zeros(len(images), MAP[0], 8, 8)}
    return pooler(maps, [BOXES[:0]] * (len(images) - 1) + [BOXES], [(1024, 1024)] * len(images))


def convolve(images: Tensor) -> Tensor:
    weight = torch.linspace(-1, 1, 2 * MAP[0]).view(2, -1, 1, 1).to(DTYPE)
    return ops.deform_conv2d(images, torch.full((len(images), 2, 4, 4), 0.25), weight, stride=(64, 64))[-1]


def attend(values: Tensor) -> Tensor:
    where = torch.linspace(0, 1, 64).view(1, 1, 8, 1, 4, 2).expand(len(values), -1, -1, -1, -1, -1)
    return ops.ms_deform_attn(values, [(128, 128)], where, values.new_ones(len(values), 1, 8, 1, 4))[-1]


def checks() -> dict[str, Callable[[], Row]]:
    calls: dict[str, Callable[[Tensor], Tensor]] = {
        **{name: partial(pool, name, BOXES) for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
        "roi_align_rotated": partial(pool, "roi_align_rotated", torch.tensor([[120.0, 130, 80, 50, 30]])),
        "pyramid": pool_pyramid,
        "deform_conv2d": convolve,
        "reduce_max": lambda images: ops.reduce_max(images, (2, 3))[-1],
    }
    return {
        **{f"{name}/huge-input": partial(huge_input, call, MAP) for name, call in calls.items()},
        "ms_deform_attn/huge-input": partial(huge_input, attend, (128 * 128, 8, 32)),
        "roi_align/huge-output": huge_output,
    }
