"""The task-aligned assigners: for upright and rotated boxes, and those of YOLO26 for masks and for poses."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import (
    HALVES,
    Arguments,
    Declined,
    Original,
    Sample,
    is_named,
    replaces,
    require,
    widened_on_cuda,
)
from mylib.compat.clients.ultralytics._assigner_tables import assign_by_masks, assign_by_poses
from mylib.compat.clients.ultralytics._boxes import centred_boxes, corners_of, in_degrees

_MODULE, _UPRIGHT, _ROTATED = "ultralytics.utils.tal", "TaskAlignedAssigner", "RotatedTaskAlignedAssigner"
_MASKS, _POSES = "SegTaskAlignedAssigner", "PoseTaskAlignedAssigner"
# Each kind of assigner, and the further arguments that its steps take.
_EXTRAS = {
    _ROTATED: set(),
    _MASKS: {"pd_coef", "mask_scale", "proto", "gt_masks"},
    _POSES: {"pd_kpts", "gt_kpts"},
    _UPRIGHT: set[str](),
}
_STEPS = (
    "get_pos_mask get_box_metrics pair_overlaps iou_calculation select_candidates_in_gts select_topk_candidates "
    "select_highest_overlaps get_targets"
)
# Where two metrics are equal to rounding, an anchor may come or go.
TIED_SHARE = 1e-4


def assign(
    assigner: Any,
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    truth: Tensor,
    labels: Tensor,
    valid: Tensor,
    **extra: Any,
) -> tuple[Tensor, Tensor]:
    """What `ops.task_aligned_assign` gives, by the rules of an assigner of ultralytics. Angles are in its radians."""
    kind, rotated = _kind_of(assigner), truth.shape[-1] == 5
    require(rotated == (kind == _ROTATED) and extra.keys() == _EXTRAS[kind], f"for arguments that {kind} does not take")
    require(scores.shape[-1] == assigner.num_classes, "for another number of classes than the assigner's")
    if kind in (_MASKS, _POSES):
        by_tables = assign_by_masks if kind == _MASKS else assign_by_poses
        return by_tables(assigner, scores, boxes, points, truth, labels, valid, **extra)
    alpha, final_topk = assigner.alpha, getattr(assigner, "topk2", assigner.topk)
    if widened_on_cuda(scores.dtype, scores) in HALVES:  # the original rounds this power, which reorders close anchors
        scores, alpha = scores.pow(alpha), 1.0
    return ops.task_aligned_assign(
        scores,
        in_degrees(boxes) if rotated else boxes,
        points,
        in_degrees(truth) if rotated else truth,
        labels,
        valid,
        topk=assigner.topk,
        alpha=alpha,
        beta=assigner.beta,
        final_topk=None if final_topk == assigner.topk else final_topk,
        eps=assigner.eps,
        ties_as_topk=True,
        **_enlargement(assigner, rotated),
    )


def _kind_of(assigner: Any) -> str:
    """The library's class whose steps it has."""
    for kind in _EXTRAS:
        owner = getattr(sys.modules[_MODULE], kind, None)
        if is_named(owner, f"{_MODULE}.{kind}") and all(
            getattr(type(assigner), step, None) is getattr(owner, step, None) for step in _STEPS.split()
        ):
            return kind
    raise Declined(f"for {type(assigner).__name__}, which has steps of its own")


def _enlargement(assigner: Any, rotated: bool) -> dict[str, Any]:
    """How this release widens the search of a small box. The attributes that it reads tell, and the probe confirms.

    The first enlarged nothing. Later ones took sides under the first stride to the second, and the newest all sides.
    """
    reads = assigner.select_candidates_in_gts.__code__.co_names
    if "stride" not in reads:
        return {"min_side": assigner.stride_val if "stride_val" in reads else 0.0}
    require(not rotated or "clone" in reads, "in a release that enlarges the true rotated boxes themselves")
    return {
        "min_side": assigner.stride_val if "stride_val" in reads else assigner.stride[1],
        "small_side": assigner.stride[0],
    }


def _crowded_images(sample: Sample, owner: Any) -> Iterator[Arguments]:
    images, objects, classes = 2, 6, 3
    steps = torch.arange(2.0, 64, 4, dtype=torch.float32, device="cpu")
    points = torch.cartesian_prod(steps, steps).flip(1)
    for kind, final_topk in [(_UPRIGHT, 4), (_UPRIGHT, 2), (_ROTATED, 4), (_MASKS, 2), (_POSES, 4)]:
        if not hasattr(sys.modules[_MODULE], kind):
            continue
        rotated, options = kind == _ROTATED, {"topk": 4, "num_classes": classes, "alpha": 0.5, "beta": 3.0}
        sigmas = [(0.2 + sample.rand(3)).to(sample.device)] if kind == _POSES else []
        assigner = getattr(sys.modules[_MODULE], kind)(*sigmas, **options)
        if hasattr(assigner, "topk2"):
            assigner.topk2 = final_topk
        assigner.bs, assigner.n_max_boxes = images, objects
        assigner.anc_strides = 2.0 ** (1 + sample.randint(3, len(points))).to(sample.device)
        truth = centred_boxes(sample, images * objects, 40, rotated).view(images, objects, -1)
        truth[..., :2] += 16
        truth[:, 1, 2], truth[:, 2, 3] = 5, 11  # releases enlarge sides under one stride or under another
        boxes = centred_boxes(sample, images * len(points), 30, rotated).view(images, len(points), -1)
        boxes[..., :2] += points - 15
        valid = torch.ones_like(truth[..., :1])
        valid[1, -1] = 0
        extras = {
            "pd_coef": sample.randint(5, images, len(points), 2) - 2.0,  # their products are exact in any dtype
            "mask_scale": 0.25 * valid[:, 0],
            "proto": sample.randint(5, images, 2, 16, 16) - 1.5,
            "gt_masks": sample.rand(images, objects, 16, 16) > 0.6,
            "pd_kpts": points[:, None] + sample.randn(images, len(points), 3, 2),
            "gt_kpts": torch.cat([truth[:, :, None, :2].repeat(1, 1, 3, 1), sample.randn(images, objects, 3, 1)], 3),
        }
        yield {
            "self": assigner,
            "pd_scores": sample.rand(images, len(points), classes),
            "pd_bboxes": boxes if rotated else corners_of(boxes),
            "anc_points": points,
            "gt_labels": sample.randint(classes, images, objects, 1).float(),
            "gt_bboxes": truth if rotated else corners_of(truth),
            "mask_gt": valid,
            **{name: extras[name] for name in _EXTRAS[kind]},
        }


@replaces(
    _MODULE, f"{_UPRIGHT}._forward", _crowded_images, name=f"{_MODULE}.{_UPRIGHT}", flips=TIED_SHARE, eager_only=True
)
def _dense_targets(
    original: Original,
    self: Any,
    pd_scores: Tensor,
    pd_bboxes: Tensor,
    anc_points: Tensor,
    gt_labels: Tensor,
    gt_bboxes: Tensor,
    mask_gt: Tensor,
    **extra: Any,
) -> tuple[Tensor, ...]:
    labels, valid = gt_labels.squeeze(2).long(), mask_gt.squeeze(2).bool()
    matches, weights = assign(self, pd_scores, pd_bboxes, anc_points, gt_bboxes, labels, valid, **extra)
    foreground, index = matches >= 0, matches.clamp(min=0)
    classes = labels.clamp(min=0).gather(1, index)
    boxes = gt_bboxes.gather(1, index[..., None].expand_as(pd_bboxes))
    dtype = widened_on_cuda(torch.promote_types(pd_scores.dtype, pd_bboxes.dtype), pd_scores)
    return classes, boxes, _one_hot(classes, weights, self.num_classes).to(dtype), foreground, index


def _one_hot(classes: Tensor, weights: Tensor, count: int) -> Tensor:
    """On a CPU, writing the zeros would take longer than the assignment. NumPy asks the system for clear pages."""
    import numpy

    if not weights.is_cpu:
        return (classes[..., None] == torch.arange(count, device=classes.device)) * weights[..., None]
    values = weights.numpy()
    targets, positives = numpy.zeros((*values.shape, count), values.dtype), values.nonzero()
    targets[(*positives, classes.numpy()[positives])] = values[positives]
    return torch.from_numpy(targets)
