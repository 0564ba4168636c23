"""The making of training targets."""

from functools import partial

import torchvision
from torchvision.models.detection._utils import Matcher

from benchmarks.case import Benchmark, Case, Target, difference
from scenes.boxes import anchor_boxes, random_boxes, training_batch
from scenes.ultralytics import as_ultralytics_takes, import_ultralytics


def match_boxes(objects: int, side: int, scale: int = 1) -> Case:
    truth, anchors = random_boxes(objects, side, side, (16, 400)), anchor_boxes(side).repeat(scale, 1)
    matcher = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    return Case(
        lambda ops: ops.match_boxes(truth, anchors, 0.5, 0.4, True)[0],
        reference=lambda: matcher(torchvision.ops.box_iou(truth, anchors)),
        floor=anchors.sum,
    )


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
