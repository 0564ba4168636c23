"""YOLO's losses, which are taken anchor by anchor from an assigner's matches and weights."""

import math

import torch
from torch import Tensor, where

from mylib.ops._box_formulas import penalised_iou, probiou
from mylib.ops._definition import compute_dtype, definition

__all__ = ["anchor_box_loss", "anchor_class_loss", "anchor_distribution_loss", "anchor_mask_loss"]

_OVERLAP_EPS = 1e-7
_SHORT_OF_LAST_BIN = 0.01


def anchor_class_loss(
    logits: Tensor, labels: Tensor, matches: Tensor, weights: Tensor, class_weights: Tensor | None = None
) -> Tensor:
    """The binary cross-entropy of each anchor's classes, against targets that are never stored.

    An anchor's target is its weight in the class of its true box, and 0 in the other classes.

    Args:
        logits: [B, A, C]. A permuted [B, C, A] is read in place.
        labels: [B, G], the true boxes' integer classes.
        matches: [B, A], the index of each anchor's true box, or -1 for the background.
        weights: [B, A], from 0 to 1.
        class_weights: [C], a factor for each class's loss.

    Returns:
        [B, A], summed over the classes. It is float64 if an input is, and otherwise float32.
    """
    return torch.ops.mylib.anchor_class_loss(logits, labels, matches, weights, class_weights)


def anchor_box_loss(
    boxes: Tensor,
    truth: Tensor,
    matches: Tensor,
    weights: Tensor,
    strides: Tensor | None = None,
    variance_floor: float = 0.0,
) -> Tensor:
    """Each anchor's weight times 1 less its overlap with its true box: the complete IoU or, if rotated, ProbIoU.

    Args:
        boxes: the predictions: [B, A, 4] as (x1, y1, x2, y2), or [B, A, 5] as (cx, cy, w, h, degrees).
        truth: [B, G, 4] or [B, G, 5], the true boxes.
        matches: [B, A], the index of each anchor's true box, or -1 for the background.
        weights: [B, A].
        strides: [A]. Each anchor predicts in units of its stride, so its true box is divided by that.
        variance_floor: added to the variances of rotated boxes, as in `box_probiou`.

    Returns:
        [B, A], with 0 for the background. It is float64 if an input is, and otherwise float32.
    """
    return torch.ops.mylib.anchor_box_loss(boxes, truth, matches, weights, strides, variance_floor)


def anchor_distribution_loss(
    logits: Tensor, points: Tensor, truth: Tensor, matches: Tensor, weights: Tensor, strides: Tensor | None = None
) -> Tensor:
    """Each anchor's weight times the distribution focal loss of its distances to the sides of its true box.

    Args:
        logits: [B, A, 4, R]: for the left, top, right and bottom side, over the distances 0 to R - 1.
        points: [A, 2], the anchors' (x, y) in the units of `truth`.
        truth: [B, G, 4] as (x1, y1, x2, y2), or [B, G, 5] as (cx, cy, w, h, degrees).
        matches: [B, A], the index of each anchor's true box, or -1 for the background.
        weights: [B, A].
        strides: [A]. Each anchor's distances are in units of its stride.

    Returns:
        [B, A], averaged over the sides, with 0 for the background. It is float64 if an input is, and otherwise float32.
    """
    return torch.ops.mylib.anchor_distribution_loss(logits, points, truth, matches, weights, strides)


def anchor_mask_loss(
    prototypes: Tensor,
    coefficients: Tensor,
    truth: Tensor,
    matches: Tensor,
    masks: Tensor,
    instances: Tensor,
    overlap: bool = False,
) -> Tensor:
    """The binary cross-entropy of each anchor's mask, summed inside its true box and divided by that box's area.

    Args:
        prototypes: [B, C, h, w].
        coefficients: [B, A, C]. Their product with the image's prototypes gives an anchor's logits.
        truth: [B, G, 4] in the prototypes' pixels. Pixel (x, y) is inside if `x1 <= x < x2` and `y1 <= y < y2`.
        matches: [B, A], the index of each anchor's true box, or -1 for the background.
        masks: [N, h, w]: probabilities, or bool or integers with non-zero as set.
        instances: [B, G], the index of each true box's mask.
        overlap: `masks` is instead [B, h, w], and an object has the pixels that equal its number in `instances`.

    Returns:
        [B, A], with 0 for the background. It is float64 if an input other than `masks` is, and otherwise float32.
    """
    return torch.ops.mylib.anchor_mask_loss(prototypes, coefficients, truth, matches, masks, instances, overlap)


def _dtype_of(*tensors: Tensor | None) -> torch.dtype:
    return compute_dtype(*(tensor for tensor in tensors if tensor is not None))


def _of_anchors(table: Tensor, matches: Tensor, background: int) -> Tensor:
    """From [B, G, K] to [B, A, K]."""
    rows = torch.cat([table.new_full((table.shape[0], 1, table.shape[2]), background), table.detach()], 1)
    return rows.gather(1, (matches.long() + 1).unsqueeze(2).expand(-1, -1, table.shape[2]))


def logit_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The binary cross-entropy. `wrong` is the target's share in the class that the logit speaks against."""
    margin, wrong = where(logits < 0, -logits, logits), where(logits < 0, targets, 1 - targets)
    return wrong * where(wrong == 0, 0.0, margin) + (-margin).exp().log1p()


def _weighted(losses: Tensor, matches: Tensor, weights: Tensor) -> Tensor:
    return where(matches.long() < 0, 0.0, weights.detach().to(losses.dtype) * losses)


@definition("anchor_class_loss")
def _anchor_class_loss(
    logits: Tensor, labels: Tensor, matches: Tensor, weights: Tensor, class_weights: Tensor | None
) -> Tensor:
    dtype = _dtype_of(logits, weights, class_weights)
    is_label = _of_anchors(labels.long().unsqueeze(2), matches, -1) == torch.arange(
        logits.shape[2], device=logits.device
    )
    losses = logit_entropy(logits.to(dtype), where(is_label, weights.detach().to(dtype).unsqueeze(2), 0.0))
    return (losses if class_weights is None else losses * class_weights.detach().to(dtype)).sum(2)


@definition("anchor_box_loss")
def _anchor_box_loss(
    boxes: Tensor, truth: Tensor, matches: Tensor, weights: Tensor, strides: Tensor | None, variance_floor: float
) -> Tensor:
    dtype = _dtype_of(boxes, truth, weights, strides)
    wanted = _of_anchors(truth.to(dtype), matches, 1)
    if strides is not None:
        is_angle = torch.arange(truth.shape[2], device=truth.device) == 4
        wanted = where(is_angle, wanted, wanted / strides.detach().to(dtype).unsqueeze(1))
    one_if_finite = 1 + (wanted - wanted).sum(2, keepdim=True)
    found = where(matches.long().unsqueeze(2) < 0, 1.0, boxes.to(dtype)) * one_if_finite
    if truth.shape[2] == 5:
        overlap = probiou(found, wanted, _OVERLAP_EPS, variance_floor)
    else:
        overlap = penalised_iou(found, wanted, "aspect", _OVERLAP_EPS, for_loss=True)
    return _weighted(1 - overlap, matches, weights)


@definition("anchor_distribution_loss")
def _anchor_distribution_loss(
    logits: Tensor, points: Tensor, truth: Tensor, matches: Tensor, weights: Tensor, strides: Tensor | None
) -> Tensor:
    dtype = _dtype_of(logits, points, truth, weights, strides)
    distances = _distances_to_sides(points.detach().to(dtype), _of_anchors(truth.to(dtype), matches, 1))
    if strides is not None:
        distances = distances / strides.detach().to(dtype).unsqueeze(1)
    bins = torch.arange(logits.shape[3], device=logits.device)
    farthest = (bins[-1].to(dtype) - _SHORT_OF_LAST_BIN).expand_as(distances)
    distances = where(distances < 0, 0.0, where(distances > farthest, farthest, distances))
    shares = 1 - (distances.unsqueeze(3) - bins.to(dtype)).abs()
    surprises = -where(matches.long()[:, :, None, None] < 0, 0.0, logits.to(dtype)).log_softmax(3)
    return _weighted(where(shares <= 0, 0.0, shares * surprises).sum(3).sum(2) / 4, matches, weights)


def _distances_to_sides(points: Tensor, boxes: Tensor) -> Tensor:
    if boxes.shape[2] == 4:
        return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], 2)
    dx, dy, radians = points[:, 0] - boxes[..., 0], points[:, 1] - boxes[..., 1], boxes[..., 4] * (math.pi / 180)
    offsets = torch.stack([dx * radians.cos() - dy * radians.sin(), dx * radians.sin() + dy * radians.cos()], 2)
    return torch.cat([boxes[..., 2:4] / 2 + offsets, boxes[..., 2:4] / 2 - offsets], 2)


@definition("anchor_mask_loss")
def _anchor_mask_loss(
    prototypes: Tensor,
    coefficients: Tensor,
    truth: Tensor,
    matches: Tensor,
    masks: Tensor,
    instances: Tensor,
    overlap: bool,
) -> Tensor:
    # From here on, maps are [B, A, h, w]. The background has an empty box.
    dtype = _dtype_of(prototypes, coefficients, truth)
    x1, y1, x2, y2 = _of_anchors(truth.to(dtype), matches, 0)[..., None, None].unbind(2)
    y, x = (torch.arange(size, device=masks.device).to(dtype) for size in masks.shape[1:])
    inside = ((x >= x1) & (x < x2)) & ((y[:, None] >= y1) & (y[:, None] < y2))
    numbers = _of_anchors(instances.long().unsqueeze(2), matches, 0)
    if overlap:
        targets = (masks.detach().to(dtype).unsqueeze(1) == numbers.to(dtype).unsqueeze(3)).to(dtype)
    else:
        shapes = (masks.detach() if masks.is_floating_point() else masks != 0).to(dtype)
        targets = torch.cat([shapes, shapes.new_zeros((1, *shapes.shape[1:]))])[numbers[..., 0]]
    mixes = where(matches.long().unsqueeze(2) < 0, 0.0, coefficients.to(dtype))
    logits = where(inside, (mixes @ prototypes.to(dtype).flatten(2)).view_as(inside), 0.0)
    sums, areas = where(inside, logit_entropy(logits, targets), 0.0).sum(3).sum(2), ((x2 - x1) * (y2 - y1))[..., 0, 0]
    return where(areas > 0, sums / where(areas > 0, areas, 1.0), 0.0)
