"""soft_nms and the rotated-box operators, beside OpenCV and torchvision."""

from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor

from benchmarks.case import Benchmark, Call, Case, Target, few_differ
from scenes.boxes import detections


def rotated_detections(count: int, objects: int, canvas: float) -> tuple[Tensor, Tensor]:
    """(cx, cy, w, h, angle) boxes scattered around objects that each point their own way, and their scores."""
    boxes, scores, owner = detections(count, objects, canvas, (12, 120))
    angles = 180 * torch.rand(objects)[owner] + 3 * torch.randn(count)
    return torch.cat([torchvision.ops.box_convert(boxes, "xyxy", "cxcywh"), angles[:, None]], 1), scores


def soft_nms_by_opencv(boxes: Tensor, scores: Tensor, method: str) -> Call:
    """The boxes must hold whole numbers."""
    import cv2

    rectangles = torchvision.ops.box_convert(boxes, "xyxy", "xywh").int().numpy()
    confidences: Any = scores.numpy()  # OpenCV's stubs leave out the arrays that it takes
    code = getattr(cv2.dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    return lambda: cv2.dnn.softNMSBoxes(rectangles, confidences, 1e-3, 0.3, 0, 0.5, code)[1]


def nms_rotated_by_opencv(boxes: Tensor, scores: Tensor, threshold: float) -> Call:
    import cv2

    clockwise = [((x, y), (width, height), -angle) for x, y, width, height, angle in boxes.tolist()]
    confidences: Any = scores.numpy()
    return lambda: cv2.dnn.NMSBoxesRotated(clockwise, confidences, 0, threshold)


def soft_nms(count: int, objects: int, method: str, scale: int = 1) -> Case:
    boxes, scores, _ = detections(count * scale, objects * scale, 1000 * scale**0.5, (16, 400))
    boxes = boxes.round()
    return Case(
        lambda ops: ops.soft_nms(boxes, scores, method=method)[0],
        reference=soft_nms_by_opencv(boxes, scores, method),
        check=few_differ,
    )


def nms_rotated(count: int, objects: int, scale: int = 1) -> Case:
    boxes, scores = rotated_detections(count * scale, objects * scale, 2000 * scale**0.5)

    def against_torchvisions_iou(ours: Tensor, _: Any) -> str | None:
        """OpenCV takes a box inside another for an IoU of 1, so it serves for the time only."""
        remaining, kept = scores.argsort(descending=True), []
        while len(remaining):
            kept.append(remaining[0])
            ious = torchvision.ops.box_iou(boxes[remaining[:1]], boxes[remaining[1:]], fmt="cxcywhr")
            remaining = remaining[1:][ious[0] <= 0.3]
        return few_differ(ours, torch.stack(kept))

    return Case(
        lambda ops: ops.nms_rotated(boxes, scores, 0.3),
        reference=nms_rotated_by_opencv(boxes, scores, 0.3),
        check=against_torchvisions_iou,
    )


def box_iou_rotated(count: int, canvas: float, scale: int = 1) -> Case:
    first, second = (rotated_detections(rows, rows, canvas)[0] for rows in (count * scale, count))

    def rarely_differ(ours: Tensor, expected: Tensor) -> str | None:
        """torchvision's own result is wrong for a rare pair whose edges nearly coincide."""
        differing = int(((ours - expected).abs() > 1e-4).sum())
        return None if differing <= ours.numel() / 100_000 else f"{differing} IoUs differ"

    return Case(
        lambda ops: ops.box_iou_rotated(first, second),
        reference=lambda: torchvision.ops.box_iou(first, second, fmt="cxcywhr"),
        check=rarely_differ,
    )


BENCHMARKS = [
    *(
        Benchmark(
            f"soft_nms/5k-{method}", partial(soft_nms, 5000, 400, method), Target(3), against="OpenCV", cpu_only=True
        )
        for method in ("linear", "gaussian")
    ),
    Benchmark("nms_rotated/5k", partial(nms_rotated, 5000, 500), Target(20), against="OpenCV", cpu_only=True),
]
if hasattr(torch.ops.torchvision, "box_iou_rotated"):  # 0.26 has none
    BENCHMARKS += [
        Benchmark("box_iou_rotated/2k-scene", partial(box_iou_rotated, 2000, 1000), Target(10)),
        Benchmark("box_iou_rotated/500-piled", partial(box_iou_rotated, 500, 100), Target(1)),
    ]
