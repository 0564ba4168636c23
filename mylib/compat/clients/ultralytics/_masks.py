"""Instance masks: their assembly and their IoU."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, is_named, replaces, require
from mylib.compat.clients.ultralytics._boxes import EPS

_OPS = "ultralytics.utils.ops"
_MATCHING = "_process_batch"
_VALIDATION = "ultralytics.models.yolo.segment.val"
_PIXELS_PER_PROTOTYPE = 4
_PIXELS_NEAR_ZERO = 1e-5
_CACHED_VALUES = 2**18


def _prototypes(sample: Sample, owner: Any) -> Iterator[Arguments]:
    """The shapes pad the network's input by nothing, by whole and half prototypes, and by an odd count."""
    for index, shape in enumerate([(32, 48), (36, 72), (42, 72), (47, 72), (40, 41), (8, 12)]):
        yield {
            "protos": sample.randn(3, 8, 12),
            "masks_in": sample.randn(4, 3),
            "bboxes": sample.boxes(4, max(shape)),
            "shape": shape,
            "upsample": index % 2 == 0,
        }


def _assembled(protos: Tensor, coefficients: Tensor, boxes: Tensor, size: Sequence[int], **route: Any) -> Tensor:
    require(coefficients.dtype == boxes.dtype == torch.float32, "for coefficients or boxes that are not float32")
    return ops.assemble_masks(protos.float(), coefficients, boxes, size, **route).view(torch.uint8)


@replaces(_OPS, "process_mask", _prototypes, flips=_PIXELS_NEAR_ZERO)
def _process_mask(
    original: Original, protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int], upsample: bool
) -> Tensor:
    if upsample:
        return _assembled(protos, masks_in, bboxes, shape)
    rows, columns = protos.shape[1:]
    scales = bboxes.new_tensor([columns / shape[1], rows / shape[0]] * 2)
    return _assembled(protos, masks_in, bboxes * scales, (rows, columns))


@replaces(_OPS, "process_mask_native", _prototypes, flips=_PIXELS_NEAR_ZERO)
def _process_mask_native(
    original: Original, protos: Tensor, masks_in: Tensor, bboxes: Tensor, shape: Sequence[int]
) -> Tensor:
    # The padding was added to the network's input. It is cut off on the coarsest grid that has lines at its edges.
    padded = [_PIXELS_PER_PROTOTYPE * side for side in protos.shape[1:]]
    window = _letterbox(padded, shape)
    cell = next(cell for cell in (4, 2, 1) if all(length % cell == 0 for length in window))
    grid = [side // cell for side in padded]
    via = None if cell == _PIXELS_PER_PROTOTYPE else grid
    return _assembled(protos, masks_in, bboxes, shape, via=via, crop=_letterbox(grid, shape))


def _letterbox(canvas: Sequence[int], image: Sequence[int]) -> list[int]:
    """The (top, left, height, width) of an image that is scaled to fit a canvas, and centred on it."""
    scale = min(outer / inner for outer, inner in zip(canvas, image, strict=True))
    height, width = (max(round(side * scale), 1) for side in image)
    return [(canvas[0] - height) // 2, (canvas[1] - width) // 2, height, width]


def _flat_masks(sample: Sample, owner: Any) -> Iterator[Arguments]:
    first, second = sample.rand(3, 40).round(), sample.rand(4, 40).round()
    first[0] = second[0] = 0
    yield {"mask1": first, "mask2": second}


@replaces("ultralytics.utils.metrics", "mask_iou", _flat_masks, eager_only=True)
def _mask_iou(original: Original, mask1: Tensor, mask2: Tensor, eps: float) -> Tensor:
    require(eps == EPS, "for another eps")
    require(mask1.dtype == mask2.dtype == torch.float32, "for masks that are not float32")
    require(not (mask1.requires_grad or mask2.requires_grad), "for masks that need a gradient")
    require(_is_binary(mask1) and _is_binary(mask2), "for values other than 0 and 1")
    return ops.mask_iou(mask1[:, None], mask2[:, None])


def _validated_image(sample: Sample, owner: Any) -> Iterator[Arguments]:
    validator = object.__new__(owner)
    validator.iouv, validator.niou = (0.4 + 0.6 * sample.rand(6)).sort().values, 6
    truth = {"cls": sample.randint(2, 4).float(), "bboxes": sample.boxes(4), "masks": sample.rand(4, 6, 8).round()}
    found = {name: torch.cat([values, values]) for name, values in truth.items()}
    found["masks"] = (found["masks"] + 0.6 * sample.randn(8, 6, 8) > 0.5).float()
    yield {"self": validator, "preds": found, "batch": truth}


@replaces(_VALIDATION, f"SegmentationValidator.{_MATCHING}", _validated_image, eager_only=True)
def _true_positives(original: Original, self: Any, preds: dict[str, Tensor], batch: dict[str, Any]) -> dict[str, Any]:
    """The original widens every predicted mask to float32 on its way to `mask_iou`, which takes longer than the IoU."""
    require(len(preds["cls"]) and len(batch["cls"]), "for an image without detections or objects")
    require(_is_binary(batch["masks"]) and _is_binary(preds["masks"]), "for values other than 0 and 1")
    owner = next(kind for kind in type(self).__mro__ if is_named(kind, f"{_VALIDATION}.SegmentationValidator"))
    by_boxes = getattr(super(owner, self), _MATCHING)(preds, batch)
    by_masks = self.match_predictions(preds["cls"], batch["cls"], ops.mask_iou(batch["masks"], preds["masks"]))
    return by_boxes | {"tp_m": by_masks.cpu().numpy()}


def _is_binary(masks: Tensor) -> bool:
    if masks.dtype in (torch.bool, torch.uint8):
        return not masks.numel() or bool(masks.amax() <= 1)
    parts = masks.flatten().split(_CACHED_VALUES)
    return not any(torch.addcmul(part, part, part, value=-1).abs_().sum() for part in parts)
