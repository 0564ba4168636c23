"""Cases for a GPU alone: how training uses the operators there, and the designs that only a GPU can judge."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

import mylib
from benchmarks.case import Benchmark, Case, difference, with_grads
from benchmarks.cases.deform_conv2d import convolve, deform_conv2d, operands
from benchmarks.cases.ms_deform_attn import ms_deform_attn
from benchmarks.cases.nms import multiclass_nms
from benchmarks.cases.nms_variants import few_differ, rotated_detections
from benchmarks.cases.reduce import reduce_max
from benchmarks.cases.roi import C4, P2, P3, pooling
from scenes.boxes import detections, rois

HALF_ROUNDINGS = 8  # that a gradient may be off by, where its sums pass through a 16-bit tensor


def in_half(dtype: torch.dtype, forward: Callable[..., Tensor], tensors: list[Tensor], wide_reference: Any) -> Case:
    """Training in 16 bits. The reference gets the same values in float32, as autocast gives torchvision's operators."""
    narrow = [tensor.to(dtype).requires_grad_() for tensor in tensors]
    wide = [tensor.detach().float().requires_grad_() for tensor in narrow]
    upstream = torch.randn_like(forward(mylib.ops, *narrow))

    def step(ops: Any, leaves: list[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
        result = forward(ops, *leaves)
        return (result.detach(), *torch.autograd.grad(result, leaves, gradient))

    def check(ours: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> str | None:
        error = max(float((a.float() - b).abs().max() / b.abs().max()) for a, b in zip(ours, expected, strict=True))
        is_close = error <= HALF_ROUNDINGS * torch.finfo(dtype).eps and not any(a.isnan().any() for a in ours)
        return None if is_close else f"relative error {error:.1e}"

    reference = partial(step, wide_reference, wide, upstream.float())
    return Case(lambda ops: step(ops, narrow, upstream), reference, check=check)


def roi_align_in_half(dtype: torch.dtype) -> Case:
    regions = rois(512, P3[0], (64, 224))
    return in_half(
        dtype, lambda ops, x: ops.roi_align(x, regions, 7, 1 / 8, 2, True), [torch.randn(P3)], torchvision.ops
    )


def deform_conv2d_in_half(dtype: torch.dtype) -> Case:
    x, offset, *rest = operands((2, 256, 50, 76), 256, 3, 1)
    return in_half(dtype, convolve, [x, offset, *rest], torchvision.ops)


def attention_in_half(dtype: torch.dtype) -> Case:
    shapes = torch.tensor([(64 >> level, 64 >> level) for level in range(4)])
    where, weights = torch.rand(2, 5440, 8, 4, 4, 2), torch.rand(2, 5440, 8, 4, 4) / 8

    def forward(ops: Any, value: Tensor) -> Tensor:
        return ops.ms_deform_attn(value, shapes, where, weights)

    return in_half(dtype, forward, [torch.randn(2, 5440, 8, 32)], mylib.ops)


def deterministic(build: Callable[[], Case]) -> Case:
    """Only mylib is asked to be: the references would refuse, or leave their kernels."""
    case = build()

    def run(ops: Any) -> Any:
        torch.use_deterministic_algorithms(ops is mylib.ops)
        try:
            return case.run(ops)
        finally:
            torch.use_deterministic_algorithms(False)

    return replace(case, run=run)


def beside_the_cpu(call: Callable[..., Any], tensors: tuple[Tensor, ...], check: Any = difference) -> Case:
    """For operators that no other library has on a GPU. The reference's time includes the copies."""
    return Case(
        lambda ops: call(ops, *tensors),
        lambda: call(mylib.ops, *(tensor.cpu() for tensor in tensors)).to(tensors[0].device),
        check=check,
    )


def soft_nms(count: int, objects: int) -> Case:
    found = detections(count, objects, 1000, (16, 400))[:2]
    return beside_the_cpu(lambda ops, *args: ops.soft_nms(*args, method="gaussian")[0], found, few_differ)


def nms_rotated(count: int, objects: int) -> Case:
    found = rotated_detections(count, objects, 2000)
    return beside_the_cpu(lambda ops, *args: ops.nms_rotated(*args, 0.3), found, few_differ)


def box_iou_rotated(count: int, canvas: float) -> Case:
    boxes = tuple(rotated_detections(count, count, canvas)[0] for _ in range(2))
    return beside_the_cpu(lambda ops, *args: ops.box_iou_rotated(*args), boxes)


def roi_align_rotated_train() -> Case:
    x, (index, low, high) = torch.randn(P3), rois(512, P3[0], (64, 224)).split([1, 2, 2], 1)
    upright = torch.cat([index, low, high], 1)
    turned = torch.cat([index, (low + high) / 2, high - low, torch.full_like(index, 360)], 1)
    step = with_grads(lambda function, boxes, *more: function(x, boxes, 7, 1 / 8, 2, *more), x)
    return Case(lambda ops: step(ops.roi_align_rotated, turned), lambda: step(mylib.ops.roi_align, upright, True))


roi_train = partial(pooling, "roi_align", P3, 512, (64, 224), 7, 2, True, train=True)
AGAINST: dict[str, dict[str, Callable[[], Case]]] = {
    "torchvision": {
        "roi_align/train-float16": partial(roi_align_in_half, torch.float16),
        "roi_align/train-bfloat16": partial(roi_align_in_half, torch.bfloat16),
        "roi_align/train-deterministic": partial(deterministic, roi_train),
        "roi_align/mask-targets": partial(pooling, "roi_align", (16, 1, 800, 1216), 128, (32, 600), 28, -1, True),
        "roi_align/one-channel-train": partial(
            pooling, "roi_align", (16, 1, 200, 304), 512, (32, 400), 28, 2, True, train=True
        ),
        # Every bin has many pixels, so the loads in flight decide.
        "roi_align/occupancy": partial(pooling, "roi_align", P2, 4000, (64, 224), 7, -1, True, channels_last=True),
        "roi_pool/train-deterministic": partial(
            deterministic, partial(pooling, "roi_pool", C4, 128, (32, 700), 7, train=True)
        ),
        "deform_conv2d/train-float16": partial(deform_conv2d_in_half, torch.float16),
        "deform_conv2d/train-bfloat16": partial(deform_conv2d_in_half, torch.bfloat16),
        "deform_conv2d/train-deterministic": partial(
            deterministic, partial(deform_conv2d, (2, 256, 25, 38), 256, 3, 1, train=True)
        ),
        "deform_conv2d/depthwise-train": partial(deform_conv2d, (8, 192, 56, 56), 192, 5, 1, groups=192, train=True),
        "multiclass_nms/batch-32": partial(multiclass_nms, 32, 8400, 80, 0.001, 100),
    },
    "grid_sample": {
        "ms_deform_attn/train-deterministic": partial(deterministic, partial(ms_deform_attn, 64, 4, 5440, train=True))
    },
    "float32": {"ms_deform_attn/train-float16": partial(attention_in_half, torch.float16)},
    "roi_align": {"roi_align_rotated/train": roi_align_rotated_train},
    "the CPU": {
        "soft_nms/5k": partial(soft_nms, 5000, 400),
        "nms_rotated/20k": partial(nms_rotated, 20_000, 2000),
        "box_iou_rotated/4k-scene": partial(box_iou_rotated, 4000, 1000),
        "box_iou_rotated/1k-piled": partial(box_iou_rotated, 1000, 100),
    },
    "torch.amax": {
        # Long enough that the loads in flight decide, and not the launch.
        "reduce_max/long-rows": partial(reduce_max, (64, 256, 4096), (2,)),
        "reduce_max/long-columns": partial(reduce_max, (64, 256, 4096), (1,)),
    },
}

BENCHMARKS = [
    Benchmark(name, build, against=against, gpu_only=True)
    for against, cases in AGAINST.items()
    for name, build in cases.items()
]
