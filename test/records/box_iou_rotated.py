import torch
import torchvision

from records import BadInput, Draw, Record
from records._rotated import plain_iou, rotated_detections


def sample(draw: Draw) -> dict:
    count, others, paired = draw.count_up_to(3, 20, 600), draw.extent(3, 40, 1100), draw.choice(False, False, True)
    boxes = rotated_detections(draw, count + (count if paired else others))
    return {"boxes1": boxes[:count].clone(), "boxes2": boxes[count:].clone(), "paired": paired}


def torchvision_iou(boxes1, boxes2, paired):
    ious = torchvision.ops.box_iou(boxes1, boxes2, fmt="cxcywhr")
    return ious.diagonal() if paired else ious


RECORDS = [
    Record(
        name="box_iou_rotated",
        schemas=('mylib::box_iou_rotated(Tensor boxes1, Tensor boxes2, bool paired=False, str mode="iou") -> Tensor',),
        sample=sample,
        reference=plain_iou,
        data=("boxes1", "boxes2"),
        bad_inputs=(
            BadInput("upright boxes", lambda a: {"boxes1": a["boxes1"][:, :4]}, r"boxes1 must have shape \[5, 5\]"),
            BadInput("one bare box", {"boxes2": torch.ones(5)}, r"boxes2 must have shape \[M, 5\], got \[5\]"),
            BadInput("unpaired", {"boxes2": torch.ones(4, 5), "paired": True}, r"boxes2 must have shape \[5, 5\]"),
            BadInput("boolean boxes", lambda a: {"boxes1": a["boxes1"].bool()}, "boxes1 must be .* got Bool"),
        ),
        torchvision=torchvision_iou if hasattr(torch.ops.torchvision, "box_iou_rotated") else None,  # 0.26 has none
        tolerance=1e-4,
    )
]
