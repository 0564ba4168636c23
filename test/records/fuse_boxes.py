import math

import torch

from records import BadInput, Draw, Record
from records._nms import bad_selection_inputs, best_first, detections, iou_with


def sample(draw: Draw) -> dict:
    count = draw.count_up_to(6, 70, 6000)
    return {
        "boxes": detections(draw, count),
        "scores": draw.uniform(-0.05, 1, count),
        "iou_threshold": draw.choice(0.55, 0.3, 0.0),
        "idxs": draw.choice(None, draw.indices(3, count), draw.indices(9, count).int()),
        "models": draw.choice(1, 2, 5),
    }


def mean_box(boxes, scores, members):
    weights = scores[members]
    return boxes[members[0]] if len(members) == 1 or weights.sum() == 0 else weights / weights.sum() @ boxes[members]


def plain_fuse_boxes(boxes, scores, iou_threshold, idxs=None, models=1):
    first, last = boxes.detach().double().reshape(-1, 4).chunk(2, 1)
    boxes = torch.cat([torch.where(last < first, last, first), torch.where(last < first, first, last)], 1)
    scores, idxs = scores.detach().double(), torch.zeros(len(scores), dtype=torch.int64) if idxs is None else idxs
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1).tolist()
    groups, alone, fused = [], [], boxes.clone()  # a group's box is in the row of its first member
    for index in best_first(scores):
        if scores[index] < 0 or areas[index] == 0:
            continue
        if not (math.isfinite(scores[index]) and math.isfinite(areas[index])):
            alone.append([index])
            continue
        heads = torch.tensor([members[0] for members in groups], dtype=torch.int64)
        ious = iou_with(boxes[index], fused[heads]).masked_fill(idxs[heads] != idxs[index], -math.inf)
        if groups and ious.max() > iou_threshold:
            members = groups[ious.argmax()]
            members.append(index)
            fused[members[0]] = mean_box(boxes, scores, members)
        else:
            groups.append([index])
    groups = sorted(groups + alone)
    values = [sum(scores[group].tolist()) / len(group) * min(len(group), models) / models for group in groups]
    values = torch.tensor(values, dtype=torch.float64)
    order = best_first(values)
    heads = [groups[position][0] for position in order]
    return fused[heads], values[order], idxs[heads]


RECORDS = [
    Record(
        name="fuse_boxes",
        schemas=(
            "mylib::fuse_boxes(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, int models=1) "
            "-> (Tensor, Tensor, Tensor)",
            "mylib::_check_fuse_boxes(Tensor boxes, Tensor scores, Tensor? idxs, int models) -> ()",
        ),
        sample=sample,
        reference=plain_fuse_boxes,
        data=("scores",),
        coordinates=("boxes",),
        bad_inputs=(
            *bad_selection_inputs(4, has_idxs=True, has_max_output=False),
            BadInput("no models", {"models": 0}, "models must be at least 1, got 0"),
        ),
        data_dependent_shape=True,
        result_dtypes=lambda a: (
            a["boxes"].dtype if a["boxes"].is_floating_point() else torch.float32,
            a["scores"].dtype,
            torch.int64 if a["idxs"] is None else a["idxs"].dtype,
        ),
    )
]
