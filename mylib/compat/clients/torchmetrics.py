"""torchmetrics: the run lengths in which mean average precision keeps its masks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require

OLDEST_RELEASE = "1.8"


def _items(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for kinds in (("segm",), ("bbox", "segm")):
        yield {
            "iou_type": kinds,
            "box_format": "xyxy",
            "max_detection_thresholds": [1, 10, 100],
            "coco_backend": _installed_backend(owner),
            "item": {"boxes": sample.boxes(3), "masks": sample.rand(3, 9, 70) < 0.7},
            "warn": True,
        }


def _installed_backend(helpers: Any) -> Any:
    return helpers.CocoBackend("pycocotools" if helpers._PYCOCOTOOLS_AVAILABLE else "faster_coco_eval")


@replaces(
    "torchmetrics.detection.helpers",
    "_get_safe_item_values",
    _items,
    name="mask encoding",
    eager_only=True,
    keeps=["box_convert", "_fix_empty_tensors", "_warning_on_too_many_detections"],
)
def _encode_masks(
    original: Original,
    iou_type: Any,
    box_format: str,
    max_detection_thresholds: list[int],
    coco_backend: Any,
    item: dict[str, Any],
    warn: bool,
) -> list[Any]:
    require("segm" in iou_type, "without masks, where there is nothing to gain")
    masks = item.get("masks")
    require(
        isinstance(masks, Tensor) and masks.dim() == 3 and masks.numel(),
        "for no masks, or masks that are not [N, H, W]",
    )
    assert masks is not None
    is_binary = masks.dtype == torch.bool or (masks.dtype == torch.uint8 and masks.amax() <= 1)
    require(is_binary, "for masks that are not bool, or uint8 of 0 and 1")
    encoded = tuple((tuple(rle["size"]), rle["counts"]) for rle in ops.encode_rle(masks))
    # The original converts the boxes and warns of too many objects. For that it needs only as many masks, of any size.
    too_many = warn and len(masks) > max_detection_thresholds[-1]
    blanks = torch.zeros(len(masks) if too_many else 0, 1, 1, dtype=masks.dtype, device="cpu")
    return [original(item={**item, "masks": blanks})[0], encoded]
