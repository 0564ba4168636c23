"""The IoU of instance masks, and the matching that validation does by it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import (
    Arguments,
    Correction,
    Declined,
    Original,
    Sample,
    float_dtype,
    is_autocast,
    is_named,
    replaces,
    require,
    require_numbers,
    widened_on_cuda,
)
from mylib.compat.clients.ultralytics._boxes import EPS

_MATCHING = "_process_batch"
_VALIDATION = "ultralytics.models.yolo.segment.val"
_CACHED_VALUES = 2**18


def _flat_masks(sample: Sample, owner: Any) -> Iterator[Arguments]:
    first, second = sample.rand(3, 40).round(), sample.rand(4, 40).round()
    first[0] = second[0] = 0
    yield {"mask1": first, "mask2": second}


def _in_floats(original: Original, mask1: Tensor, mask2: Tensor, **rest: Any) -> Tensor:
    return original(mask1=mask1.to(torch.get_default_dtype()), mask2=mask2.to(torch.get_default_dtype()))


def _are_integers(arguments: Arguments) -> bool:
    return not (arguments["mask1"].is_floating_point() or arguments["mask2"].is_floating_point())


_WRAPPING = Correction("the intersection of uint8 masks wraps at 256", _are_integers, _in_floats)


@replaces("ultralytics.utils.metrics", "mask_iou", _flat_masks, eager_only=True, corrects=[_WRAPPING])
def _mask_iou(original: Original, mask1: Tensor, mask2: Tensor, eps: float) -> Tensor:
    require(mask1.dim() == mask2.dim() == 2, "for masks that are not [N, pixels]")
    floats = [masks for masks in (mask1, mask2) if masks.is_floating_point()]
    dtype = float_dtype(*floats) if floats else torch.get_default_dtype()
    if floats and is_autocast(floats[0]):  # the product is in its dtype, and the areas in the masks'
        dtype = widened_on_cuda(torch.promote_types(dtype, torch.get_autocast_dtype(mask1.device.type)), floats[0])
    try:
        require_numbers(eps)
        require(eps == EPS and dtype != torch.float64, "for another eps, or float64")
        require(not (mask1.requires_grad or mask2.requires_grad), "for masks that need a gradient")
        require(_are_binary(mask1, mask2), "for values other than 0 and 1")
    except Declined:
        if floats:
            raise
        return _in_floats(original, mask1, mask2)  # integers must not wrap in these cases either
    return ops.mask_iou(mask1[:, None], mask2[:, None]).to(dtype)


def _validated_image(sample: Sample, owner: Any) -> Iterator[Arguments]:
    validator = object.__new__(owner)
    validator.iouv, validator.niou = (0.4 + 0.6 * sample.rand(6)).sort().values, 6
    truth = {"cls": sample.randint(2, 4).float(), "bboxes": sample.boxes(4), "masks": sample.rand(4, 6, 8).round()}
    found = {name: torch.cat([values, values]) for name, values in truth.items()}
    found["masks"] = (found["masks"] + 0.6 * sample.randn(8, 6, 8) > 0.5).float()
    yield {"self": validator, "preds": found, "batch": truth}


@replaces(
    _VALIDATION,
    f"SegmentationValidator.{_MATCHING}",
    _validated_image,
    eager_only=True,
    keeps=["match_predictions", _MATCHING],
)
def _true_positives(original: Original, self: Any, preds: dict[str, Tensor], batch: dict[str, Any]) -> dict[str, Any]:
    """The original widens every predicted mask to float32 on its way to `mask_iou`, which takes longer than the IoU."""
    require(len(preds["cls"]) and len(batch["cls"]), "for an image without detections or objects")
    require(_are_binary(batch["masks"], preds["masks"]), "for values other than 0 and 1")
    owner = next(kind for kind in type(self).__mro__ if is_named(kind, f"{_VALIDATION}.SegmentationValidator"))
    by_boxes = getattr(super(owner, self), _MATCHING)(preds, batch)
    by_masks = self.match_predictions(preds["cls"], batch["cls"], ops.mask_iou(batch["masks"], preds["masks"]))
    return by_boxes | {"tp_m": by_masks.cpu().numpy()}


def _are_binary(*stacks: Tensor) -> bool:
    """It reads once."""
    faults = []
    for masks in stacks:
        if masks.is_floating_point():
            parts = masks.flatten().split(_CACHED_VALUES) if masks.is_cpu else [masks]
            faults += [torch.addcmul(part, part, part, value=-1).abs_().sum() != 0 for part in parts]
        elif masks.dtype != torch.bool and masks.numel():
            faults += [masks.amax() > 1, *([masks.amin() < 0] if masks.is_signed() else [])]
    return not (faults and torch.stack(faults).any())
