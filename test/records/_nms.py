"""Samples, bad inputs and plain references that the NMS family shares."""

import math

import torch
from torch import Tensor

from records import BadInput, Draw


def as_computed(boxes: Tensor) -> Tensor:
    return boxes if boxes.dtype == torch.float64 else boxes.float()


def iou_with(box: Tensor, boxes: Tensor, mode: str = "iou") -> Tensor:
    """One xyxy box against many, with each step rounded to their dtype."""
    sides = (torch.minimum(box[2:], boxes[:, 2:]) - torch.maximum(box[:2], boxes[:, :2])).clamp(min=0)
    shared = sides[:, 0] * sides[:, 1]
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    area = (box[2] - box[0]) * (box[3] - box[1])
    return shared / (area + areas - shared if mode == "iou" else area if mode == "iof" else torch.minimum(area, areas))


def overlap_row(boxes: Tensor, index: int, mode: str, iou_threshold: float) -> Tensor:
    """`iou_with`, but NaN for a pair with a box that takes no part in NMS."""
    sides = boxes[:, 2:] - boxes[:, :2]
    areas = sides[:, 0] * sides[:, 1]
    takes_part = ~areas.isnan() if iou_threshold < 0 else (sides[:, 0] > 0) & (areas > 0) & areas.isfinite()
    return iou_with(boxes[index], boxes, mode).where(takes_part & takes_part[index], math.nan)


def best_first(scores: Tensor) -> list[int]:
    values = scores.tolist()
    return sorted(range(len(values)), key=lambda i: (0, 0) if math.isnan(values[i]) else (1, -values[i]))


def same_class(idxs: Tensor | None, index: int) -> Tensor | bool:
    return True if idxs is None else (idxs == idxs[index]) | (idxs.isnan() & idxs[index].isnan())


def greedy(iou_row, scores: Tensor, iou_threshold: float, idxs: Tensor | None, max_output: int | None) -> Tensor:
    """The textbook algorithm. `iou_row(i)` is the IoU of box i with every box."""
    suppressed = torch.zeros(len(scores), dtype=torch.bool)
    kept = []
    for index in best_first(scores):
        if len(kept) == max_output:
            break
        if not suppressed[index]:
            kept.append(index)
            suppressed |= (iou_row(index).double() > iou_threshold) & same_class(idxs, index)
    return torch.tensor(kept, dtype=torch.int64)


def leaders(iou_row, scores: Tensor, iou_threshold: float, idxs: Tensor | None) -> Tensor:
    """The same, giving for each box the kept box that took it."""
    taken_by = torch.full((len(scores),), -1)
    for index in best_first(scores):
        if taken_by[index] < 0:
            taken_by[(taken_by < 0) & (iou_row(index).double() > iou_threshold) & same_class(idxs, index)] = index
            taken_by[index] = index
    return taken_by


def plain_nms(boxes, scores, iou_threshold, max_output=None, idxs=None) -> Tensor:
    if boxes.numel() == 0:  # as in torchvision, the other arguments are then not read
        return torch.zeros(0, dtype=torch.int64)
    boxes = as_computed(boxes.detach())
    return greedy(lambda i: iou_with(boxes[i], boxes), scores, iou_threshold, idxs, max_output)


def clustered(draw: Draw, count: int, canvas: float = 200) -> Tensor:
    """[count, 4] as (cx, cy, w, h), scattered around a few objects as a detector's boxes are."""
    objects = draw.extent(2, 20, 600)
    truth = torch.cat([draw.uniform(0, canvas, objects, 2), draw.uniform(2, 4, objects, 2).exp()], 1)
    rows = truth[draw.indices(objects, count)]
    return rows + rows[:, 2:].repeat(1, 2) * draw.uniform(-0.2, 0.2, count, 4)


def detections(draw: Draw, count: int, canvas: float = 200) -> Tensor:
    centres, sides = clustered(draw, count, canvas).split(2, 1)
    return torch.cat([centres - sides / 2, centres + sides / 2], 1)


def bad_selection_inputs(columns: int | str, has_idxs: bool, has_max_output: bool = True) -> tuple[BadInput, ...]:
    classes = (
        BadInput("too few idxs", {"idxs": torch.zeros(4, dtype=torch.int64)}, r"idxs must have shape \[5\], got \[4\]"),
        BadInput("complex idxs", {"idxs": torch.zeros(5, dtype=torch.complex64)}, "idxs must be .* got ComplexFloat"),
    )
    limit = BadInput("negative max_output", {"max_output": -1}, "max_output must be None or at least 0, got -1")
    return (
        BadInput("short rows", lambda a: {"boxes": a["boxes"][:, :3]}, rf"boxes must have shape \[5, {columns}\]"),
        BadInput("batch of boxes", lambda a: {"boxes": a["boxes"][None]}, rf"boxes must have shape \[N, {columns}\]"),
        BadInput("one bare box", lambda a: {"boxes": a["boxes"][0]}, rf"boxes must have shape \[N, {columns}\]"),
        BadInput("boolean boxes", lambda a: {"boxes": a["boxes"].bool()}, "boxes must be .* got Bool"),
        BadInput("too few scores", lambda a: {"scores": a["scores"][:4]}, r"scores must have shape \[5\], got \[4\]"),
        BadInput("column of scores", lambda a: {"scores": a["scores"][:, None]}, r"scores must have shape \[5\]"),
        BadInput("integer scores", lambda a: {"scores": a["scores"].long()}, "scores must be .* got Long"),
        *([limit] if has_max_output else ()),
        *(classes if has_idxs else ()),
    )


UNKNOWN_MODE = BadInput("unknown mode", {"mode": "IoU"}, "mode must be 'iou', 'iof' or 'ios', got 'IoU'")

CHECK_SCHEMA = (
    "mylib::_check_nms(str op, Tensor boxes, bool rotated, Tensor scores, Tensor? idxs, SymInt? max_output, "
    'str mode="iou") -> ()'
)
