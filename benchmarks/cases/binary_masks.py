"""The operators on binary masks, beside torchvision, plain torch, the run-length libraries and OpenCV."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.case import Benchmark, Call, Case, Target
from scenes.boxes import detections, random_boxes


def ellipses_in(boxes: Tensor, height: int, width: int) -> Tensor:
    centres, radii = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    x, y = ((torch.arange(side) - centres[:, i, None]) / radii[:, i, None] for i, side in enumerate((width, height)))
    return x[:, None] ** 2 < 1 - y[:, :, None] ** 2


def objects(count: int, height: int, width: int) -> Tensor:
    return ellipses_in(random_boxes(count, height, width, (16, 0.6 * height)), height, width)


def one_read(masks: Tensor) -> Call:
    return masks.view(torch.uint8).amax


def iou_by_product(masks1: Tensor, masks2: Tensor) -> Tensor:
    first, second = masks1.flatten(1).float(), masks2.flatten(1).float()
    shared = first @ second.T
    return shared / (first.sum(1)[:, None] + second.sum(1) - shared).clamp(min=1)


def masks_to_boxes(scale: int = 1) -> Case:
    masks = objects(100 * scale, 480, 640)
    return Case(lambda ops: ops.masks_to_boxes(masks), floor=one_read(masks))


def mask_iou(make: Callable[[int], Tensor], scale: int = 1) -> Case:
    first, second = make(100 * scale), make(100)
    return Case(lambda ops: ops.mask_iou(first, second), lambda: iou_by_product(first, second), floor=one_read(first))


def mask_nms_by_product(masks: Tensor, scores: Tensor, threshold: float, classes: Tensor) -> Tensor:
    order = scores.argsort(descending=True)
    overlapping = ((iou_by_product(masks, masks) > threshold) & (classes[:, None] == classes)).cpu()
    dropped, kept = torch.zeros_like(overlapping[0]), []
    for index in order.tolist():
        if not dropped[index]:
            kept.append(index)
            dropped |= overlapping[index]
    return torch.tensor(kept)


def mask_nms(scale: int = 1) -> Case:
    boxes, scores, owner = detections(200 * scale, 30 * scale, 288, (16, 170))
    masks, classes = ellipses_in(boxes, 288, 288), owner % scale
    plain = partial(mask_nms_by_product, masks, scores, 0.5, classes)
    return Case(lambda ops: ops.mask_nms(masks, scores, 0.5, classes), plain, floor=one_read(masks))


def encode_rle(scale: int = 1) -> Case:
    import numpy as np
    import pycocotools.mask

    masks = objects(100 * scale, 480, 640)
    arrays = masks.byte().numpy()

    def peers() -> dict[str, Call]:
        import rlemasklib

        return {"rlemasklib": lambda: [rlemasklib.encode(mask) for mask in arrays]}

    return Case(
        lambda ops: ops.encode_rle(masks),
        lambda: [pycocotools.mask.encode(np.asfortranarray(mask)) for mask in arrays],
        peers,
        floor=one_read(masks),
        check=lambda ours, expected: None if ours == expected else "counts differ",
    )


def decode_rle(scale: int = 1) -> Case:
    import pycocotools.mask

    masks = objects(100 * scale, 480, 640)
    rles: Any = pycocotools.mask.encode(masks.byte().permute(0, 2, 1).contiguous().numpy().T)

    def by_pycocotools() -> Tensor:
        """Its masks stay stored by columns, which spares it a transposition."""
        return torch.from_numpy(pycocotools.mask.decode(rles)).permute(2, 0, 1).view(torch.bool)

    return Case(lambda ops: ops.decode_rle(rles), by_pycocotools, floor=masks.zero_)


def decode_polygons(scale: int = 1) -> Case:
    """Objects of 24 vertices, as is usual in COCO. One in four has a second polygon."""
    from pycocotools import mask as coco

    boxes, angles = random_boxes(250 * scale, 480, 640, (16, 290)), torch.arange(24) * torch.pi / 12
    reach = torch.stack([angles.cos(), angles.sin()], 1) * (0.7 + 0.3 * torch.rand(len(boxes), 24, 1))
    points = (boxes[:, None, :2] * (1 - reach) + boxes[:, None, 2:] * (1 + reach)) / 2
    entries = [part.tolist() for five in points.flatten(1).split(5) for part in five.split([1, 1, 1, 2])]

    def by_pycocotools() -> Tensor:
        rles: Any = [coco.merge(coco.frPyObjects(polygons, 480, 640)) for polygons in entries]
        return torch.from_numpy(coco.decode(rles)).permute(2, 0, 1).view(torch.bool)

    floor = torch.empty(len(entries), 480, 640, dtype=torch.bool).zero_
    return Case(lambda ops: ops.decode_rle(entries, (480, 640)), by_pycocotools, floor=floor)


def masks_to_polygons(scale: int = 1) -> Case:
    """OpenCV's outlines pass through the pixels' centres, so only their number is compared."""
    import cv2

    masks = objects(100 * scale, 480, 640)

    def by_opencv() -> list[list[Any]]:
        found = [
            cv2.findContours(m, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)[0] for m in masks.view(torch.uint8).numpy()
        ]
        return [[outline.ravel().tolist() for outline in outlines] for outlines in found]

    def check(ours: Any, expected: Any) -> str | None:
        return None if list(map(len, ours)) == list(map(len, expected)) else "the numbers of outlines differ"

    return Case(lambda ops: ops.masks_to_polygons(masks), by_opencv, floor=one_read(masks), check=check)


def connected_components(count: int, side: int, specks: float, scale: int = 1) -> Case:
    import cv2

    masks = objects(count * scale, side, side) ^ (torch.rand(count * scale, side, side) < specks)
    results = torch.empty(2, *masks.shape, dtype=torch.int32)

    def areas_by_opencv() -> Tensor:
        found: list[Any] = [cv2.connectedComponentsWithStats(mask) for mask in masks.view(torch.uint8).numpy()]
        return torch.stack([torch.from_numpy(stats[:, 4].take(labels)) for _, labels, stats, _ in found]) * masks

    return Case(lambda ops: ops.connected_components(masks)[1], areas_by_opencv, floor=results.zero_)


by_torch = partial(Benchmark, against="plain torch", memory=True)
by_pycocotools = partial(Benchmark, against="pycocotools", cpu_only=True)
by_opencv = partial(Benchmark, against="OpenCV", cpu_only=True)
BENCHMARKS = [
    Benchmark("masks_to_boxes/100-vga", masks_to_boxes, Target(15)),
    by_torch("mask_iou/100-objects", partial(mask_iou, lambda count: objects(count, 288, 288)), Target(5)),
    by_torch("mask_iou/100-noise", partial(mask_iou, lambda count: torch.rand(count, 288, 288) < 0.5), Target(5)),
    by_torch("mask_nms/200", mask_nms, Target(5)),
    by_pycocotools("encode_rle/100-vga", encode_rle, Target(15, best_peer=2)),
    by_pycocotools("decode_rle/100-vga", decode_rle, Target(2)),
    by_pycocotools("decode_rle/200-polygons", decode_polygons, Target(5)),
    by_opencv("masks_to_polygons/100-vga", masks_to_polygons, Target(1)),
    by_opencv("connected_components/16-small", partial(connected_components, 16, 256, 0.002), Target(8)),
    by_opencv("connected_components/1-large", partial(connected_components, 1, 2048, 0.002), Target(3)),
    by_opencv("connected_components/noise", partial(connected_components, 4, 512, 0.5), Target(1)),
]
