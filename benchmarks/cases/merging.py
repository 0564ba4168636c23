"""Merging detections: nms_groups, fuse_boxes, and supervision and sahi with and without `mylib.accelerate`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor

import mylib
from benchmarks.case import Benchmark, Case, Target
from benchmarks.cases.nms_variants import rotated_detections
from scenes.boxes import detections


def groups_by_matrix(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """torchvision's NMS, and then each box's first match among the kept ones."""
    kept = torchvision.ops.nms(boxes, scores, threshold)
    leaders = kept[(torchvision.ops.box_iou(boxes, boxes[kept]) > threshold).byte().argmax(1)]
    return leaders.index_put_((kept,), kept)


def nms_groups(count: int, scale: int = 1) -> Case:
    boxes, scores, _ = detections(count * scale, count * scale // 4, 3000 * scale**0.5, (15, 60))
    return Case(lambda ops: ops.nms_groups(boxes, scores, 0.5), partial(groups_by_matrix, boxes, scores, 0.5))


def fusion_by_ensemble_boxes(boxes: Tensor, scores: Tensor, idxs: Tensor, models: int) -> Callable[[], Any]:
    """The boxes must lie between 0 and 1."""
    from ensemble_boxes import weighted_boxes_fusion

    lists = [[part.tolist() for part in tensor.tensor_split(models)] for tensor in (boxes, scores, idxs)]
    return lambda: weighted_boxes_fusion(*lists)


def fuse_boxes(count: int, scale: int = 1) -> Case:
    boxes, scores, owner = detections(count * scale, count * scale // 10, 1, (0.02 / scale**0.5, 0.2 / scale**0.5))
    boxes, idxs = boxes.clamp(0, 1), owner % 5
    by_package = fusion_by_ensemble_boxes(boxes, scores, idxs, 3)
    return Case(
        lambda ops: ops.fuse_boxes(boxes, scores, 0.55, idxs, 3)[0].sort(0).values,  # fused scores may tie
        lambda: torch.from_numpy(by_package()[0]).float().sort(0).values,
    )


def switched(call: Callable[[], Any], frames: int = 5) -> Case:
    """A timed call is several frames, as in a video: the first after switching is slower than the rest."""

    def plain() -> Any:
        return [call() for _ in range(frames)][-1]

    def run(ops: object) -> Any:
        with mylib.accelerate():
            return plain()

    return Case(run, plain, stages=())


def supervision_nms(count: int, with_masks: bool) -> Case:
    import supervision

    boxes, scores, owner = detections(count, count // 4, 720 if with_masks else 3000, (30, 120))
    masks = None
    if with_masks:
        (x1, y1, x2, y2), (y, x) = boxes.numpy().T[:, :, None, None], np.ogrid[:720, :720]
        masks = ((2 * x - x1 - x2) / (x2 - x1)) ** 2 < 1 - ((2 * y - y1 - y2) / (y2 - y1)) ** 2
    found = supervision.Detections(boxes.numpy(), masks, scores.numpy(), (owner % 3).numpy())
    return switched(lambda: torch.from_numpy(found.with_nms(0.5).xyxy))


def supervision_oriented_iou(count: int) -> Case:
    import supervision

    boxes = rotated_detections(count, count // 4, 600)[0]
    corners = torchvision.ops.box_convert(boxes, "cxcywhr", "xyxyxyxy").numpy()
    return switched(lambda: torch.from_numpy(supervision.oriented_box_iou_batch(corners, corners)), frames=1)


def sahi_merging(count: int) -> Case:
    from sahi.postprocess import combine

    boxes, scores, owner = detections(count, count // 4, 3000, (15, 60))
    rows = torch.cat([boxes, scores[:, None], owner[:, None] % 3], 1).numpy()
    case = switched(lambda: combine.batched_greedy_nmm(rows, "IOS", 0.5))
    case.check = lambda ours, expected: None if ours == expected else "the groups differ"
    return case


def _on_the_cpu(name: str, build: Callable[..., Case], target: float, against: str) -> Benchmark:
    return Benchmark(name, build, Target(target), against=against, cpu_only=True)


BENCHMARKS = [
    Benchmark("nms_groups/5k", partial(nms_groups, 5000), Target(20)),
    _on_the_cpu("fuse_boxes/3k", partial(fuse_boxes, 3000), 100, "ensemble-boxes"),
    _on_the_cpu("supervision/nms-5k", partial(supervision_nms, 5000, False), 50, "unswitched"),
    _on_the_cpu("supervision/mask-nms-100", partial(supervision_nms, 100, True), 4, "unswitched"),
    _on_the_cpu("supervision/oriented-iou-500", partial(supervision_oriented_iou, 500), 20, "unswitched"),
    _on_the_cpu("sahi/merge-5k", partial(sahi_merging, 5000), 4, "unswitched"),
]
