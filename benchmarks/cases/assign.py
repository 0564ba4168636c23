"""The making of training targets."""

from functools import partial

import torchvision
from torchvision.models.detection._utils import Matcher

from benchmarks.case import Benchmark, Case, Target
from benchmarks.inputs import anchor_boxes, random_boxes


def match_boxes(objects: int, side: int, scale: int = 1) -> Case:
    truth, anchors = random_boxes(objects, side, side, (16, 400)), anchor_boxes(side).repeat(scale, 1)
    matcher = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    return Case(
        lambda ops: ops.match_boxes(truth, anchors, 0.5, 0.4, True)[0],
        reference=lambda: matcher(torchvision.ops.box_iou(truth, anchors)),
        floor=anchors.sum,
    )


BENCHMARKS = [
    Benchmark("match_boxes/retinanet", partial(match_boxes, 60, 896), Target(25), memory=True),
]
