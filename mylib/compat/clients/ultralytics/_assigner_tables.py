"""YOLO26's assigners for masks and for poses, whose overlaps `task_aligned_assign` does not know.

The original pads its tables to [images, most objects, anchors]. Here a table has a row for each real object, and most
steps work on the list of pairs of an object and an anchor inside it. Rows are ranked by `torch.topk`, as in the
original, so that ties fall alike.
"""

from typing import Any

import torch
from torch import Tensor

from mylib import ops

_MASKS_PER_CLAIM = 3  # so many more anchors than an object claims have their masks compared with its own
_OBJECTS_AT_ONCE = 32  # a call compares all of these objects with all of their anchors


class _Candidates:
    """`image` and `slot` place each row in the batch. `row` and `anchor` list the pairs."""

    def __init__(self, assigner: Any, scores: Tensor, points: Tensor, truth: Tensor, labels: Tensor, valid: Tensor):
        self.assigner, self.shape, self.slots = assigner, scores.shape[:2], valid.shape[1]
        self.image, self.slot = valid.nonzero(as_tuple=True)
        boxes = truth[self.image, self.slot][None]
        self.inside = assigner.select_candidates_in_gts(points, boxes, torch.ones_like(boxes[..., :1]))[0]
        self.row, self.anchor = self.inside.nonzero(as_tuple=True)
        self.pairs = self.image[self.row], self.slot[self.row], self.anchor
        pair_labels = labels[self.image, self.slot][self.row]
        self.confidence = scores[self.pairs[0], self.anchor, pair_labels].pow(assigner.alpha)

    def metric(self, overlaps: Tensor) -> Tensor:
        return self.confidence * overlaps.pow(self.assigner.beta)

    def table(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.inside.shape).index_put_((self.row, self.anchor), values)

    def assign(self, overlaps: Tensor) -> tuple[Tensor, Tensor]:
        metric, places = self.metric(overlaps), self.pairs[0] * self.shape[1] + self.anchor
        table, numbers = self.table(metric), self.slot.int()[:, None] + 1
        owns = self._owners(table, overlaps, places)[self.image] == numbers
        if self.assigner.topk2 != self.assigner.topk:
            owns &= torch.zeros_like(owns).scatter_(1, table.mul_(owns).topk(self.assigner.topk2).indices, True)
        is_own = owns[self.row, self.anchor]
        metric = metric * is_own
        best_metric, best_overlap = (
            _greatest(values, self.row, len(table))[self.row] for values in (metric, overlaps * is_own)
        )
        weights = _greatest(metric * best_overlap / (best_metric + self.assigner.eps), places, self.shape.numel())
        matches = numbers.new_full(self.shape, -1).index_add_(0, self.image, owns * numbers)
        return matches.long(), weights.view(self.shape).to(torch.promote_types(weights.dtype, torch.float32))

    def _owners(self, table: Tensor, overlaps: Tensor, places: Tensor) -> Tensor:
        """[images, anchors]: the slot of each anchor's object plus 1, and 0 for the background."""
        best, size = table.topk(self.assigner.topk).indices, self.shape.numel()
        claimed, claimed_places = self.inside.gather(1, best).long(), self.image[:, None] * self.shape[1] + best
        claims, claimant = (
            places.new_zeros(size).index_add_(0, claimed_places.flatten(), values.flatten())
            for values in (claimed, claimed * (self.slot[:, None] + 1))
        )
        # A contested anchor goes to the first of the objects that overlap it most, and to slot 0 if none does.
        is_closest = (overlaps == _greatest(overlaps, places, size)[places]) & (overlaps > 0)
        earliness = _greatest((self.slots - self.pairs[1]) * is_closest, places, size)
        closest = (self.slots - earliness) % self.slots
        return torch.where(claims > 1, closest + 1, claimant).int().view(self.shape)


def _greatest(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """Of each group, and at least 0."""
    return values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")


def assign_by_poses(
    assigner: Any,
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    truth: Tensor,
    labels: Tensor,
    valid: Tensor,
    **poses: Tensor,
) -> tuple[Tensor, Tensor]:
    candidates = _Candidates(assigner, scores, points, truth, labels, valid)
    return candidates.assign(assigner.pair_overlaps(candidates.pairs, truth, boxes, **poses))


def assign_by_masks(
    assigner: Any,
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    truth: Tensor,
    labels: Tensor,
    valid: Tensor,
    pd_coef: Tensor,
    mask_scale: Tensor,
    proto: Tensor,
    gt_masks: Tensor,
) -> tuple[Tensor, Tensor]:
    """The overlap is the mean of the boxes' and the masks'. The latter counts as 0 beyond an object's best anchors."""
    candidates = _Candidates(assigner, scores, points, truth, labels, valid)
    images, slots, anchors = candidates.pairs
    of_boxes = assigner.iou_calculation(truth[images, slots], boxes[images, anchors])
    table = candidates.table(candidates.metric(of_boxes) + assigner.eps)
    best = table.topk(min(_MASKS_PER_CLAIM * assigner.topk, table.shape[1])).indices
    image = candidates.image[:, None]
    crops = boxes[image, best] * mask_scale[image]
    parts = pd_coef[image, best], crops, gt_masks[candidates.image, candidates.slot]
    counts = valid.sum(1).tolist()
    found = [
        _mask_overlaps(prototypes, *some)
        for prototypes, *of_image in zip(proto, *(part.split(counts) for part in parts), strict=True)
        for some in zip(*(part.split(_OBJECTS_AT_ONCE) for part in of_image), strict=True)
    ]
    of_masks = table.zero_().scatter_(1, best, torch.cat(found).to(table.dtype))[candidates.row, anchors]
    return candidates.assign((of_boxes + of_masks.to(of_boxes.dtype)) / 2)


def _mask_overlaps(prototypes: Tensor, coefficients: Tensor, crops: Tensor, masks: Tensor) -> Tensor:
    """[objects, K]: the IoU of each object's mask with those that its K anchors predict."""
    objects, each = crops.shape[:2]
    predicted = ops.assemble_masks(prototypes, coefficients.flatten(0, 1), crops.flatten(0, 1), prototypes.shape[1:])
    return ops.mask_iou(masks, predicted).view(objects, objects, each).diagonal().T
