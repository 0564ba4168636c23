import torch

from mylib.ops._definition import definition_of
from records import BadInput, Draw, Record
from records._nms import bad_selection_inputs, detections
from records._rotated import rotated_detections


def sample(draw: Draw) -> dict:
    count, kind = draw.count_up_to(6, 40, 4000), draw.choice("rotated", "upright", "upright", "probiou", "probiou")
    return {
        "boxes": (detections if kind == "upright" else rotated_detections)(draw, count),
        "scores": draw.normal(count),
        "iou_threshold": draw.choice(0.7, 0.5, 0.3, 0.1),
        "idxs": draw.choice(None, draw.indices(3, count)),
        "max_output": draw.choice(None, None, draw.extent(3, 10, 300)),
        "metric": "probiou" if kind == "probiou" else "iou",
    }


RECORDS = [
    Record(
        name="fast_nms",
        schemas=(
            "mylib::fast_nms(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, "
            'SymInt? max_output=None, str metric="iou") -> Tensor',
            "mylib::_check_fast_nms(Tensor boxes, Tensor scores, Tensor? idxs, SymInt? max_output, str metric) -> ()",
        ),
        sample=sample,
        reference=definition_of("fast_nms"),
        data=("scores",),
        coordinates=("boxes",),
        bad_inputs=(
            *bad_selection_inputs("[45]", has_idxs=True),
            BadInput("unknown metric", {"metric": "giou"}, "metric must be 'iou' or 'probiou', got 'giou'"),
            BadInput("upright ProbIoU", {"boxes": torch.ones(5, 4), "metric": "probiou"}, r"must have shape \[5, 5\]"),
        ),
        data_dependent_shape=True,
    )
]
