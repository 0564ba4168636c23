"""The task-aligned assigners, for upright and rotated boxes."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, is_named, replaces, require, require_floats
from mylib.compat.clients.ultralytics._boxes import centred_boxes, corners_of, in_degrees

_MODULE, _UPRIGHT, _ROTATED = "ultralytics.utils.tal", "TaskAlignedAssigner", "RotatedTaskAlignedAssigner"
_STEPS = "get_pos_mask get_box_metrics pair_overlaps select_topk_candidates select_highest_overlaps get_targets"
_GEOMETRY = "iou_calculation select_candidates_in_gts"
# Where torch.topk chooses among metrics of 0 in another order, an anchor with a weight of 0 may come or go.
_TIED_SHARE = 1e-4


def _crowded_images(sample: Sample, owner: Any) -> Iterator[Arguments]:
    images, objects, classes = 2, 6, 3
    steps = torch.arange(2.0, 64, 4, dtype=torch.float32, device="cpu")
    points = torch.cartesian_prod(steps, steps).flip(1)
    for rotated, final_topk in [(False, 5), (False, 2), (True, 5)]:
        assigner = getattr(sys.modules[_MODULE], _ROTATED if rotated else _UPRIGHT)(5, classes, 0.5, 3.0)
        if hasattr(assigner, "topk2"):
            assigner.topk2 = final_topk
        assigner.bs, assigner.n_max_boxes = images, objects
        truth = centred_boxes(sample, images * objects, 40, rotated).view(images, objects, -1)
        truth[..., :2] += 16
        truth[:, 1, 2], truth[:, 2, 3] = 5, 11  # releases enlarge sides under one stride or under another
        boxes = centred_boxes(sample, images * len(points), 30, rotated).view(images, len(points), -1)
        boxes[..., :2] += points - 15
        valid = torch.ones_like(truth[..., :1])
        valid[1, -1] = 0
        yield {
            "self": assigner,
            "pd_scores": sample.rand(images, len(points), classes),
            "pd_bboxes": boxes if rotated else corners_of(boxes),
            "anc_points": points,
            "gt_labels": sample.randint(classes, images, objects, 1).float(),
            "gt_bboxes": truth if rotated else corners_of(truth),
            "mask_gt": valid,
        }


@replaces(
    _MODULE, f"{_UPRIGHT}._forward", _crowded_images, name=f"{_MODULE}.{_UPRIGHT}", flips=_TIED_SHARE, eager_only=True
)
def _assign(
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
    rotated = gt_bboxes.shape[-1] == 5
    plain = _inherits(self, _UPRIGHT, _STEPS) and _inherits(self, _ROTATED if rotated else _UPRIGHT, _GEOMETRY)
    require(plain and not extra, f"for {type(self).__name__}, which has steps of its own")
    require_floats(pd_bboxes, gt_bboxes)
    labels, final_topk = gt_labels.squeeze(2).long(), getattr(self, "topk2", self.topk)
    matches, weights = ops.task_aligned_assign(
        pd_scores,
        in_degrees(pd_bboxes) if rotated else pd_bboxes,
        anc_points,
        in_degrees(gt_bboxes) if rotated else gt_bboxes,
        labels,
        mask_gt.squeeze(2).bool(),
        topk=self.topk,
        alpha=self.alpha,
        beta=self.beta,
        min_side=getattr(self, "stride_val", 0.0),
        final_topk=None if final_topk == self.topk else final_topk,
        eps=self.eps,
    )
    foreground, index = matches >= 0, matches.clamp(min=0)
    classes = labels.clamp(min=0).gather(1, index)
    boxes = gt_bboxes.gather(1, index[..., None].expand_as(pd_bboxes))
    targets = _untouched_zeros((*index.shape, self.num_classes), weights)
    image, anchor = foreground.nonzero(as_tuple=True)
    targets[image, anchor, classes[image, anchor]] = weights[image, anchor]
    return classes, boxes, targets, foreground, index


def _inherits(assigner: Any, owner: str, methods: str) -> bool:
    found = {name: getattr(assigner, name) for name in methods.split() if hasattr(assigner, name)}
    return all(is_named(method, f"{_MODULE}.{owner}.{name}") for name, method in found.items())


def _untouched_zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """torch writes its zeros, which takes longer than the assignment. NumPy asks the system for clear pages."""
    import numpy

    return torch.from_numpy(numpy.zeros(shape, like.numpy().dtype)) if like.is_cpu else like.new_zeros(shape)
