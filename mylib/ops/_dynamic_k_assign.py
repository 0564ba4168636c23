"""The dynamic-k assignment of anchors to true boxes."""

import math

import torch
from torch import Tensor, where
from torch.nn.functional import pad

from mylib.ops._anchor_losses import logit_entropy
from mylib.ops._box_formulas import areas
from mylib.ops._definition import compute_dtype, definition

__all__ = ["dynamic_k_assign"]

_LEAST_UNION, _IOU_EPS, _LEAST_LOGARITHM, _OUTSIDE_COST = 1e-6, 1e-7, -100.0, 1e5
_MOST_COST = torch.finfo(torch.float32).max


def dynamic_k_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    strides: Tensor,
    truth: Tensor,
    labels: Tensor,
    valid: Tensor | None = None,
    rule: str = "simota",
    topk: int = 10,
    radius: float = 2.5,
    iou_weight: float = 3.0,
    class_weight: float = 1.0,
    centres: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives each true box its cheapest anchors, and the more of them the better it is already predicted.

    Args:
        scores: [B, A, C]: the anchors' class probabilities for "simota", and their logits for "rtmdet".
        boxes: [B, A, 4], their predictions as (x1, y1, x2, y2).
        points: [A, 2], their places as (x, y).
        strides: [A], or [A, 2] along x and y.
        truth: [B, G, 4], the true boxes.
        labels: [B, G], their integer classes.
        valid: [B, G] bool, false for padding.
        rule: "simota" as in YOLOX, or "rtmdet" for RTMDet's soft labels.
        topk: a true box claims as many anchors as the sum of this many of its best IoUs, and at least one.
        radius: how far from a true box's centre, in strides, an anchor counts as near.
        iou_weight: the factor of the cost -log(IoU).
        class_weight: the factor of the class cost.
        centres: [B, G, 2], if the objects' centres are not those of their boxes.

    Returns:
        Each anchor's true box, or -1, as int64 [B, A]; and its IoU with that box, or 0, as [B, A]. IoUs are float64 if
        an input is, and otherwise float32. They have no gradient.
    """
    return torch.ops.mylib.dynamic_k_assign(
        scores, boxes, points, strides, truth, labels, valid, rule, topk, radius, iou_weight, class_weight, centres
    )


@definition("dynamic_k_assign")
def _dynamic_k_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    strides: Tensor,
    truth: Tensor,
    labels: Tensor,
    valid: Tensor | None,
    rule: str,
    topk: int,
    radius: float,
    iou_weight: float,
    class_weight: float,
    centres: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(scores, boxes, points, strides, truth, truth if centres is None else centres)
    scores, boxes, points, strides, truth = (
        each.detach().to(dtype) for each in (scores, boxes, points, strides, truth)
    )
    centres = (truth[..., :2] + truth[..., 2:]) / 2 if centres is None else centres.detach().to(dtype)
    strides = strides.unsqueeze(1) if strides.dim() == 1 else strides
    # One more row of padding gives an image without objects a minimum. From here on, tables are [B, G, A].
    valid = pad(torch.ones_like(labels, dtype=torch.bool) if valid is None else valid, (0, 1))
    truth, centres = (pad(each, (0, 0, 0, 1)).unsqueeze(2) for each in (truth, centres))
    labels, valid = pad(labels.long(), (0, 1)).masked_fill(~valid, 0), valid.unsqueeze(2)

    shared, area, true_area = areas(boxes.unsqueeze(1), truth)
    iou = shared / _at_least(area + true_area - shared, _LEAST_UNION)
    score = scores.transpose(1, 2).gather(1, labels.unsqueeze(2).expand_as(iou))
    held = _holds(truth[..., :2], truth[..., 2:], points)
    if rule == "simota":
        near = _holds(centres - radius * strides, centres + radius * strides, points)
        held, place_cost = held | near, (~(held & near)).to(dtype) * _OUTSIDE_COST
        own_term = -_at_least(score.log(), _LEAST_LOGARITHM)
        all_terms, term = (-_at_least((-each).log1p(), _LEAST_LOGARITHM) for each in (scores, score))
    else:
        distances = (points - centres).square().sum(3).sqrt() / strides[:, 0]
        place_cost, own_term = ((distances - radius) * math.log(10)).exp(), _soft_term(score, iou)
        all_terms, term = (_soft_term(each, torch.zeros_like(each)) for each in (scores, score))
    class_cost = all_terms.sum(2).unsqueeze(1) - term + own_term
    cost = class_cost * class_weight - (iou + _IOU_EPS).log() * iou_weight + place_cost

    allowed = valid & ((held & valid).sum(1, keepdim=True) > 0)
    cost = where(allowed, where(cost < _MOST_COST, cost, _MOST_COST), math.inf)
    iou = where(allowed & (iou > 0), iou.clamp(max=1), 0.0)
    ranks = torch.arange(iou.shape[2], device=iou.device)
    counts = where(ranks < topk, iou.sort(dim=2, descending=True).values, 0.0).sum(2, keepdim=True).floor().clamp(min=1)
    order = cost.sort(dim=2, stable=True).indices
    claims = torch.zeros_like(order).scatter(2, order, (ranks < counts).long()) * allowed
    objects = torch.arange(iou.shape[1], device=iou.device).unsqueeze(1)
    owns = where(claims.sum(1, keepdim=True) > 1, (objects == cost.argmin(1, keepdim=True)).long(), claims)
    return (owns * (objects + 1)).sum(1) - 1, (iou * owns).sum(1)


def _at_least(values: Tensor, least: float) -> Tensor:
    return where(values < least, least, values)


def _holds(low: Tensor, high: Tensor, points: Tensor) -> Tensor:
    within = (points > low) & (points < high)
    return within[..., 0] & within[..., 1]


def _soft_term(logits: Tensor, targets: Tensor) -> Tensor:
    return logit_entropy(logits, targets) * (logits.sigmoid() - targets).square()
