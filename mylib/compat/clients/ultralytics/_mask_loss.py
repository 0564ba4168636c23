"""The loss of instance masks."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, is_autocast, replaces, require, widened
from mylib.compat.clients.ultralytics._batch import objects_by_image

_MODULE = "ultralytics.utils.loss"
_FEWEST_UNROUNDED = 50


def _rounds_boxes(like: Tensor) -> bool:
    """On a CPU, early releases crop by rounded boxes where an image has few positive anchors."""
    return like.is_cpu and "round" in sys.modules[_MODULE].crop_mask.__code__.co_names


def _positives(sample: Sample, owner: Any) -> Iterator[Arguments]:
    yield {
        "gt_mask": sample.rand(4, 9, 12).round(),
        "pred": sample.randn(4, 3).requires_grad_(),
        "proto": sample.randn(3, 9, 12).requires_grad_(),
        "xyxy": sample.boxes(4, 12),
        "area": 0.1 + sample.rand(4),
    }


@replaces(_MODULE, "v8SegmentationLoss.single_mask_loss", _positives)
def _mask_loss(original: Original, gt_mask: Tensor, pred: Tensor, proto: Tensor, xyxy: Tensor, area: Tensor) -> Tensor:
    dtype = _loss_dtype(gt_mask, pred, proto, area)
    require(not gt_mask.requires_grad, "for targets that need a gradient")
    crops = xyxy.round() if len(xyxy) < _FEWEST_UNROUNDED and _rounds_boxes(proto) else xyxy
    losses = ops.assembled_mask_loss(proto, pred, crops, gt_mask) / area
    return (losses.sum() / (proto.shape[1] * proto.shape[2])).to(dtype)


def _assigned_images(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for overlap in (True, False):
        loss = object.__new__(owner)
        loss.overlap = overlap
        foreground = sample.rand(3, 60) < 0.1
        foreground[1], foreground[2, :_FEWEST_UNROUNDED] = False, True
        yield {
            "self": loss,
            "fg_mask": foreground,
            "masks": sample.randint(3, 3, 9, 12).float() if overlap else sample.rand(4, 9, 12).round(),
            "target_gt_idx": sample.randint(2, 3, 60),
            "target_bboxes": sample.boxes(180, 40).view(3, 60, 4),
            "batch_idx": foreground.new_tensor([[0], [0], [2], [2]], dtype=torch.float32),
            "proto": sample.randn(3, 2, 9, 12).requires_grad_(),
            "pred_masks": sample.randn(3, 60, 2).requires_grad_(),
            "imgsz": foreground.new_tensor([36, 48], dtype=torch.float32),
            "overlap": overlap,
        }


@replaces(_MODULE, "v8SegmentationLoss.calculate_segmentation_loss", _assigned_images, eager_only=True)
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
    dtype = _loss_dtype(masks, target_bboxes, proto, pred_masks)
    require(not (masks.requires_grad or target_bboxes.requires_grad), "for targets that need a gradient")
    require(imgsz.shape == (2,), "for an imgsz that is not (height, width)")
    overlap = bool(self.overlap if overlap is None else overlap)
    if overlap:  # one map holds the objects' numbers, from 1
        instances, dtype = target_gt_idx + 1, torch.promote_types(dtype, torch.float32)
    else:
        require(batch_idx.numel() == len(masks) > 0, "without one mask for each object")
        order, starts = objects_by_image(batch_idx.to(masks.device), len(proto))
        instances = order[(starts[:-1, None] + target_gt_idx).clamp(max=len(order) - 1)]
    # These round as the original's do, which decides whether a box's edge has a row of pixels or not.
    x, y = (widened(target_bboxes).unflatten(2, (2, 2)) / imgsz.flip(0)).unbind(3)
    boxes = torch.stack([x * proto.shape[3], y * proto.shape[2]], 3).flatten(2)
    # The caller has a true box for each anchor, so each positive anchor matches the one in its own place.
    matches = torch.where(fg_mask, torch.arange(fg_mask.shape[1], device=fg_mask.device), -1)
    crops = (
        boxes.where(fg_mask.sum(1)[:, None, None] >= _FEWEST_UNROUNDED, boxes.round())
        if _rounds_boxes(proto)
        else boxes
    )
    losses = ops.anchor_mask_loss(proto, pred_masks, crops, matches, masks, instances, overlap)
    if crops is not boxes:
        losses = losses * (_areas(crops) / _areas(boxes)).where(fg_mask, 0)
    return (losses.sum() / fg_mask.sum()).to(dtype)


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def _loss_dtype(*tensors: Tensor) -> torch.dtype:
    """Autocast computes a cross-entropy in float32."""
    require(all(tensor.is_floating_point() for tensor in tensors), "for tensors that are not floating")
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return torch.promote_types(dtype, torch.float32) if is_autocast(tensors[0]) else dtype
