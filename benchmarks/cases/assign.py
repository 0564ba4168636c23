"""The making of training targets."""

from collections.abc import Sequence
from functools import partial

import torch
import torchvision
from torch import Tensor
from torchvision.models.detection._utils import Matcher

from benchmarks.case import Benchmark, Case, Target, difference
from benchmarks.cases._ultralytics import import_ultralytics
from benchmarks.inputs import anchor_boxes, anchor_points, random_boxes


def match_boxes(objects: int, side: int, scale: int = 1) -> Case:
    truth, anchors = random_boxes(objects, side, side, (16, 400)), anchor_boxes(side).repeat(scale, 1)
    matcher = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    return Case(
        lambda ops: ops.match_boxes(truth, anchors, 0.5, 0.4, True)[0],
        reference=lambda: matcher(torchvision.ops.box_iou(truth, anchors)),
        floor=anchors.sum,
    )


def training_batch(objects: Sequence[int], side: int, classes: int, rotated: bool = False) -> tuple[Tensor, ...]:
    """The tensors that task_aligned_assign takes, for images with so many objects each."""
    points, strides = anchor_points(side)
    reach = 3 * strides[:, None] * (0.4 * torch.randn(len(objects), len(points), 4)).exp()
    boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], 2)
    truth = torch.stack([random_boxes(max(objects), side, side, (8, side / 2)) for _ in objects])
    valid = torch.arange(max(objects)) < torch.tensor(objects)[:, None]
    if rotated:
        boxes, truth = (
            torch.cat([torchvision.ops.box_convert(b, "xyxy", "cxcywh"), -90 * torch.rand_like(b[..., :1])], 2)
            for b in (boxes, truth)
        )
    scores, labels = torch.rand(len(objects), len(points), classes), torch.randint(classes, valid.shape)
    return scores, boxes, points, truth * valid[..., None], labels, valid


def as_ultralytics_takes(*batch: Tensor) -> tuple[Tensor, ...]:
    """Its angles are clockwise radians, and its labels and flags are columns of floats."""
    scores, boxes, points, truth, labels, valid = batch
    boxes, truth = (torch.cat([b[..., :4], -b[..., 4:].deg2rad()], 2) for b in (boxes, truth))
    return scores, boxes, points, labels[..., None].float(), truth, valid[..., None].float()


def task_aligned_assign(objects: list[int], side: int, classes: int, rotated: bool = False, scale: int = 1) -> Case:
    tal = import_ultralytics("utils.tal")
    batch = training_batch(objects * scale, side, classes, rotated)
    assigner = (tal.RotatedTaskAlignedAssigner if rotated else tal.TaskAlignedAssigner)(10, classes, 0.5, 6.0)
    theirs = as_ultralytics_takes(*batch)
    return Case(
        lambda ops: ops.task_aligned_assign(*batch, topk=10, alpha=0.5, min_side=16.0)[1],
        reference=lambda: assigner(*theirs)[2],
        check=lambda weights, targets: difference(weights, targets.sum(2)),
    )


BENCHMARKS = [
    Benchmark("match_boxes/retinanet", partial(match_boxes, 60, 896), Target(25), memory=True),
    *(
        Benchmark(f"task_aligned_assign/{name}", build, Target(6), against="ultralytics", memory=True)
        for name, build in {
            "coco": partial(task_aligned_assign, [3, 12, 7, 40, 1, 22, 90, 9], 640, 80),
            "one-crowd": partial(task_aligned_assign, [500, 1, 1, 1], 640, 80),
            "aerial": partial(task_aligned_assign, [150, 20], 1024, 15, rotated=True),
        }.items()
    ),
]
