"""The loss of instance masks."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, overrides, replaces, require, require_floats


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
