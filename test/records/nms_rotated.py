import torch

from records import Draw, Record
from records._nms import bad_selection_inputs, greedy
from records._rotated import plain_iou, rotated_detections


def sample(draw: Draw) -> dict:
    count = draw.count_up_to(6, 40, 4000)
    return {
        "boxes": rotated_detections(draw, count),
        "scores": draw.normal(count),
        "iou_threshold": draw.choice(0.5, 0.3, 0.1, 0.0),
        "idxs": draw.choice(None, draw.indices(3, count)),
        "max_output": draw.choice(None, None, draw.extent(3, 10, 300)),
    }


def plain_nms_rotated(boxes, scores, iou_threshold, idxs=None, max_output=None):
    dtype = torch.float64 if boxes.dtype == torch.float64 else torch.float32
    return greedy(lambda i: plain_iou(boxes[i, None], boxes)[0].to(dtype), scores, iou_threshold, idxs, max_output)


RECORDS = [
    Record(
        name="nms_rotated",
        schemas=(
            "mylib::nms_rotated(Tensor boxes, Tensor scores, float iou_threshold, Tensor? idxs=None, "
            "SymInt? max_output=None) -> Tensor",
        ),
        sample=sample,
        reference=plain_nms_rotated,
        data=("scores",),
        coordinates=("boxes",),
        bad_inputs=bad_selection_inputs(5, has_idxs=True),
        data_dependent_shape=True,
    )
]
