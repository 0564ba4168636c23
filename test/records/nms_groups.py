import torch

from records import BadInput, Draw, Record
from records._nms import UNKNOWN_MODE, as_computed, bad_selection_inputs, detections, leaders, overlap_row
from records._rotated import plain_iou, rotated_detections


def sample(draw: Draw) -> dict:
    rotated = draw.choice(False, False, True)
    count = draw.count_up_to(6, 40 if rotated else 90, 6000)
    return {
        "boxes": rotated_detections(draw, count) if rotated else detections(draw, count),
        "scores": draw.normal(count),
        "iou_threshold": draw.choice(0.5, 0.3, 0.7, 0.0),
        "idxs": draw.choice(None, draw.indices(3, count)),
        "mode": draw.choice("iou", "iof", "ios"),
    }


def plain_nms_groups(boxes, scores, iou_threshold, idxs=None, mode="iou"):
    boxes = as_computed(boxes.detach())

    def overlaps(i):
        if boxes.shape[1] == 5:
            return plain_iou(boxes[i, None], boxes, mode=mode)[0].to(boxes.dtype)
        return overlap_row(boxes, i, mode, iou_threshold)

    return leaders(overlaps, scores, iou_threshold, idxs)


RECORDS = [
    Record(
        name="nms_groups",
        schemas=(
            "mylib::nms_groups(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, "
            'str mode="iou") -> Tensor',
        ),
        sample=sample,
        reference=plain_nms_groups,
        data=("scores",),
        coordinates=("boxes",),
        bad_inputs=(
            *bad_selection_inputs("[45]", has_idxs=True, has_max_output=False),
            BadInput("long rows", {"boxes": torch.zeros(5, 6)}, r"shape \[5, 4\] or \[5, 5\], got \[5, 6\]"),
            UNKNOWN_MODE,
        ),
    )
]
