"""Overlaps, losses and Fast NMS, beside torchvision, torch.compile and their plain-torch forms."""

from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

from benchmarks.case import Benchmark, Call, Case, Target, with_grads
from benchmarks.cases.nms_variants import few_differ, rotated_detections
from mylib.ops._definition import definition_of
from scenes.boxes import random_boxes


def scene(count: int) -> Tensor:
    return random_boxes(count, 800, 1216, (16, 400))


def overlaps(name: str, rows: int, columns: int, scale: int = 1) -> Case:
    first, second, buffer = scene(rows * scale), scene(columns), torch.empty(rows * scale, columns)

    def peers() -> dict[str, Call]:
        return {"torch.compile": partial(torch.compile(getattr(torchvision.ops, name), dynamic=False), first, second)}

    return Case(lambda ops: getattr(ops, name)(first, second), peers=peers, floor=buffer.zero_)


def box_loss(name: str, count: int, scale: int = 1) -> Case:
    truth = scene(count * scale)
    found = truth + (truth[:, 2:] - truth[:, :2]).repeat(1, 2) * 0.1 * torch.randn_like(truth).clamp(-3, 3)
    step = with_grads(lambda function: function(found, truth, "mean"), found)
    return Case(lambda ops: step(getattr(ops, name)))


def rotated_loss(count: int, scale: int = 1) -> Case:
    truth = rotated_detections(count * scale, count, 1000)[0]
    found = truth + 2 * torch.randn_like(truth)
    step = with_grads(lambda function: function(found, truth, "mean"), found)
    return Case(lambda ops: step(ops.box_iou_rotated_loss), partial(step, definition_of("box_iou_rotated_loss")))


def probiou(count: int, scale: int = 1) -> Case:
    first, second = (rotated_detections(rows, 100, 640)[0] for rows in (count * scale, count))
    return Case(lambda ops: ops.box_probiou(first, second), partial(definition_of("box_probiou"), first, second))


def focal_loss(rows: int, classes: int, scale: int = 1) -> Case:
    logits = 1.5 * torch.randn(rows * scale, classes) - 5
    targets, buffer = (torch.rand_like(logits) < 1e-4).float(), torch.empty_like(logits)
    step = with_grads(lambda function: function(logits, targets, reduction="sum"), logits)
    return Case(
        lambda ops: step(ops.sigmoid_focal_loss),
        peers=lambda: {
            "torch.compile": partial(step, torch.compile(torchvision.ops.sigmoid_focal_loss, dynamic=False))
        },
        floor=lambda: torch.add(logits.detach(), targets, out=buffer),
    )


def fast_nms(count: int, objects: int, metric: str, scale: int = 1) -> Case:
    boxes, scores = rotated_detections(count * scale, objects * scale, 640 * scale**0.5)
    if metric == "iou":
        boxes = torchvision.ops.box_convert(boxes[:, :4], "cxcywh", "xyxy")

    def run(function: Any) -> Tensor:
        return function(boxes, scores, 0.7, metric=metric)

    return Case(
        lambda ops: run(ops.fast_nms), partial(run, definition_of("fast_nms")), floor=scores.sort, check=few_differ
    )


BENCHMARKS = [
    Benchmark("box_iou/2k", partial(overlaps, "box_iou", 2000, 2000), Target(15, 5), chart="box_iou"),
    Benchmark("box_iou/anchors", partial(overlaps, "box_iou", 15, 160_000), Target(15, 5), memory=True),
    Benchmark("generalized_box_iou/detr", partial(overlaps, "generalized_box_iou", 300, 20), Target(12, 3)),
    Benchmark("distance_box_iou/1k", partial(overlaps, "distance_box_iou", 1000, 1000)),
    Benchmark("complete_box_iou/1k", partial(overlaps, "complete_box_iou", 1000, 1000)),
    Benchmark("box_probiou/1k", partial(probiou, 1000), against="plain torch"),
    Benchmark("generalized_box_iou_loss/train", partial(box_loss, "generalized_box_iou_loss", 2000)),
    Benchmark("distance_box_iou_loss/train", partial(box_loss, "distance_box_iou_loss", 2000)),
    Benchmark("complete_box_iou_loss/train", partial(box_loss, "complete_box_iou_loss", 2000), Target(8)),
    Benchmark("box_iou_rotated_loss/train", partial(rotated_loss, 2000), against="plain torch"),
    Benchmark("sigmoid_focal_loss/train", partial(focal_loss, 80_000, 91), Target(best_peer=7), memory=True),
    Benchmark("fast_nms/3k-probiou", partial(fast_nms, 3000, 100, "probiou"), Target(150), against="plain torch"),
    Benchmark("fast_nms/3k", partial(fast_nms, 3000, 100, "iou"), against="plain torch"),
]
