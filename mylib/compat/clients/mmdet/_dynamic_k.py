"""The assigners of YOLOX and of RTMDet."""

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import HALVES, Arguments, Original, Sample, is_named, is_switched, replaces, require

_ASSIGNERS = "mmdet.models.task_modules.assigners"
_SIMOTA, _SOFT_LABELS = f"{_ASSIGNERS}.sim_ota_assigner", f"{_ASSIGNERS}.dynamic_soft_label_assigner"


def _one_image(sample: Sample, owner: Any) -> Iterator[Arguments]:
    steps = torch.arange(0.0, 48, 4, dtype=torch.float32, device="cpu")
    points = torch.cartesian_prod(steps, steps)
    priors = torch.cat([points, 4 + 4 * sample.randint(2, len(points), 2)], 1)
    for offset, has_masks in [(0, False), (0, True), (500, False)]:  # the last is far from every anchor
        reach = 4 + 8 * sample.rand(len(points), 4)
        found = SimpleNamespace(
            bboxes=torch.cat([points - reach[:, :2], points + reach[:, 2:]], 1),
            scores=sample.rand(len(points), 3),
            priors=priors,
        )
        truth = SimpleNamespace(bboxes=sample.boxes(5, 48) + offset, labels=sample.randint(3, 5))
        if has_masks:
            truth.masks = sample.rand(5, 40, 40) > 0.9
        yield {"self": owner(), "pred_instances": found, "gt_instances": truth}


@replaces(_SIMOTA, "SimOTAAssigner.assign", _one_image, eager_only=True)
def _simota(original: Original, self: Any, pred_instances: Any, gt_instances: Any, **unused: Any) -> Any:
    if not (len(gt_instances.bboxes) and len(pred_instances.bboxes)):
        return original()
    options = {"topk": self.candidate_topk, "radius": self.center_radius, "class_weight": self.cls_weight}
    return _assigned(_SIMOTA, self, pred_instances, gt_instances, rule="simota", **options)


@replaces(_SOFT_LABELS, "DynamicSoftLabelAssigner.assign", _one_image, eager_only=True, keeps=["center_of_mass"])
def _soft_labels(original: Original, self: Any, pred_instances: Any, gt_instances: Any, **unused: Any) -> Any:
    if not (len(gt_instances.bboxes) and len(pred_instances.bboxes)):
        return original()
    options, library = {"topk": self.topk, "radius": self.soft_center_radius}, sys.modules[_SOFT_LABELS]
    if hasattr(gt_instances, "masks"):
        require(isinstance(gt_instances.masks, Tensor), "for masks that are not a tensor")
        options["centres"] = library.center_of_mass(gt_instances.masks, eps=library.EPS)[None]
    return _assigned(_SOFT_LABELS, self, pred_instances, gt_instances, rule="rtmdet", **options)


def _assigned(module: str, assigner: Any, found: Any, truth: Any, **options: Any) -> Any:
    calculator, tensors = assigner.iou_calculator, (found.scores, found.bboxes, found.priors, truth.bboxes)
    is_plain = is_named(type(calculator), f"{_ASSIGNERS}.iou2d_calculator.BboxOverlaps2D") and calculator.dtype is None
    require(is_plain, "for another iou_calculator than the plain one")
    require(
        all(isinstance(tensor, Tensor) and tensor.dim() == 2 for tensor in tensors), "for boxes that are not tensors"
    )
    require(all(tensor.dtype in (torch.float32, *HALVES) for tensor in tensors), "for float64 or integer tensors")
    require(is_switched(found.bboxes.device), f"on {found.bboxes.device.type}")
    require(not (torch.is_grad_enabled() and found.bboxes.requires_grad), "for boxes that need a gradient")
    labels, (points, strides) = truth.labels.long(), (found.priors[:, :2], found.priors[:, 2:4])
    (matches,), (ious,) = ops.dynamic_k_assign(
        found.scores[None],
        found.bboxes[None],
        points,
        strides,
        truth.bboxes[None],
        labels[None],
        iou_weight=assigner.iou_weight,
        **options,
    )
    library, positive = sys.modules[module], matches >= 0
    # mmdet marks the background with a large negative overlap, unless there is nothing else.
    overlaps = ious.masked_fill(~positive & positive.any(), -library.INF)
    return library.AssignResult(len(labels), matches + 1, overlaps, labels=labels[matches].where(positive, -1))
