"""Stands for torchvision.ops.boxes. The operators are mylib's, and every other name is torchvision's."""

from functools import partial

from mylib.ops import batched_nms, box_iou, complete_box_iou, distance_box_iou, generalized_box_iou, masks_to_boxes, nms
from mylib.ops._forwarded import from_torchvision

__all__ = [
    "batched_nms",
    "box_iou",
    "complete_box_iou",
    "distance_box_iou",
    "generalized_box_iou",
    "masks_to_boxes",
    "nms",
]
__getattr__ = partial(from_torchvision, __name__)
