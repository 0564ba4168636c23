"""Instance masks: their assembly, their loss and their IoU."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, is_named, overrides, replaces, require, require_floats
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


def _positives(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {
        "gt_mask": sample.rand(4, 9, 12).round(),
        "pred": sample.randn(4, 3).requires_grad_(),
        "proto": sample.randn(3, 9, 12).requires_grad_(),
        "xyxy": sample.boxes(4, 12),
        "area": 0.1 + sample.rand(4),
    }


@replaces("ultralytics.utils.loss", "v8SegmentationLoss.single_mask_loss", _positives)
def _mask_loss(original: Original, gt_mask: Tensor, pred: Tensor, proto: Tensor, xyxy: Tensor, area: Tensor) -> Tensor:
    require_floats(gt_mask, pred, proto, xyxy)
    require(not gt_mask.requires_grad, "for targets that need a gradient")
    return (ops.assembled_mask_loss(proto, pred, xyxy, gt_mask) / area).sum() / (proto.shape[1] * proto.shape[2])


def _assigned_images(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for overlap in (True, False):
        loss = object.__new__(owner)
        loss.overlap = overlap
        foreground = sample.rand(3, 6) < 0.6
        foreground[1] = False
        yield {
            "self": loss,
            "fg_mask": foreground,
            "masks": sample.randint(3, 3, 9, 12).float() if overlap else sample.rand(4, 9, 12).round(),
            "target_gt_idx": sample.randint(2, 3, 6),
            "target_bboxes": sample.boxes(18, 40).view(3, 6, 4),
            "batch_idx": foreground.new_tensor([[0], [0], [2], [2]], dtype=torch.float32),
            "proto": sample.randn(3, 2, 9, 12).requires_grad_(),
            "pred_masks": sample.randn(3, 6, 2).requires_grad_(),
            "imgsz": foreground.new_tensor([36, 48], dtype=torch.float32),
            "overlap": overlap,
        }


@replaces("ultralytics.utils.loss", "v8SegmentationLoss.calculate_segmentation_loss", _assigned_images, eager_only=True)
def _batch_mask_loss(
    original: Original,
    self: Any,
    fg_mask: Tensor,
    masks: Tensor,
    target_gt_idx: Tensor,
    target_bboxes: Tensor,
    batch_idx: Tensor,
    proto: Tensor,
    pred_masks: Tensor,
    imgsz: Tensor,
    overlap: bool | None = None,
) -> Tensor:
    require(not overrides(self, "ultralytics", "single_mask_loss"), "for a subclass with a mask loss of its own")
    require_floats(masks, target_bboxes, proto, pred_masks)
    require(fg_mask.any() and not masks.requires_grad, "without a positive anchor, or for masks that need a gradient")
    rows, columns = proto.shape[2:]
    shares = target_bboxes[fg_mask] / imgsz.flip(0).repeat(2)
    counts = fg_mask.sum(1).tolist()
    positives = pred_masks[fg_mask], shares * shares.new_tensor([columns, rows] * 2), target_gt_idx[fg_mask]
    sums = []
    for image, parts in enumerate(zip(proto, *(values.split(counts) for values in positives), strict=True)):
        prototypes, coefficients, boxes, objects = parts
        if self.overlap if overlap is None else overlap:  # one map holds the objects' numbers, from 1
            distinct, objects = objects.unique(return_inverse=True)
            shapes = masks[image] == (distinct + 1).to(masks.dtype)[:, None, None]
        else:
            shapes = masks[batch_idx.flatten() == image]
        sums.append(ops.assembled_mask_loss(prototypes, coefficients, boxes, shapes.index_select(0, objects)))
    return (torch.cat(sums) / (shares[:, 2:] - shares[:, :2]).prod(1)).mean() / (rows * columns)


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
