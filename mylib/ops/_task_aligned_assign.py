"""The task-aligned assignment of anchors to true boxes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mylib.ops._box_formulas import penalised_iou, probiou, straightened
from mylib.ops._definition import compute_dtype, definition

__all__ = ["task_aligned_assign"]

_OVERLAP_EPS = 1e-7


def task_aligned_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    truth: Tensor,
    labels: Tensor,
    valid: Tensor | None = None,
    topk: int = 13,
    alpha: float = 1.0,
    beta: float = 6.0,
    min_side: float = 0.0,
    final_topk: int | None = None,
    eps: float = 1e-9,
    small_side: float | None = None,
    ties_as_topk: bool = False,
) -> tuple[Tensor, Tensor]:
    """Gives each true box the anchors inside it that predict it best, by `score ** alpha * overlap ** beta`.

    This is the assignment of TOOD as YOLO trains with it. The overlap is the complete IoU or, if rotated, ProbIoU.

    Args:
        scores: [B, A, C], the anchors' class probabilities.
        boxes: their predictions: [B, A, 4] as (x1, y1, x2, y2), or [B, A, 5] as (cx, cy, w, h, degrees).
        points: [A, 2], their places as (x, y).
        truth: [B, G, 4] or [B, G, 5], the true boxes.
        labels: [B, G], their integer classes.
        valid: [B, G] bool, false for padding.
        topk: how many anchors a true box claims. One that is claimed twice goes to the box that it overlaps most.
        alpha: the score's exponent.
        beta: the overlap's exponent.
        min_side: a true box looks for anchors as if its sides were at least this long.
        final_topk: how many anchors a true box keeps in the end.
        eps: added to the divisor of the weights.
        small_side: if given, only the sides under it count as `min_side`.
        ties_as_topk: on a CPU, choose among equal metrics as `torch.topk` does, and not by the lowest index.

    Returns:
        Each anchor's true box, or -1, as int64 [B, A]; and its weight [B, A], which is the metric scaled so that a
        box's best anchor gets the box's best overlap. Weights are float64 if an input is, and otherwise float32. They
        have no gradient.
    """
    return torch.ops.mylib.task_aligned_assign(
        scores,
        boxes,
        points,
        truth,
        labels,
        valid,
        topk,
        alpha,
        beta,
        min_side,
        final_topk,
        eps,
        small_side,
        ties_as_topk,
    )


@definition("task_aligned_assign")
def _task_aligned_assign(
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    truth: Tensor,
    labels: Tensor,
    valid: Tensor | None,
    topk: int,
    alpha: float,
    beta: float,
    min_side: float,
    final_topk: int | None,
    eps: float,
    small_side: float | None,
    ties_as_topk: bool,
) -> tuple[Tensor, Tensor]:
    dtype = compute_dtype(scores, boxes, points, truth)
    scores, boxes, points, truth = (tensor.detach().to(dtype) for tensor in (scores, boxes, points, truth))
    # One more row of padding gives an image without objects a maximum. From here on, tables are [B, G, A].
    valid = pad(torch.ones_like(labels, dtype=torch.bool) if valid is None else valid, (0, 1))
    truth, labels = pad(truth, (0, 0, 0, 1)), pad(labels.long(), (0, 1)).masked_fill(~valid, 0)
    small = min_side if small_side is None else min(small_side, min_side)
    sides = truth[..., 2:4] if truth.shape[2] == 5 else truth[..., 2:] - truth[..., :2]
    sides = sides.masked_fill(sides < small, min_side)
    if truth.shape[2] == 5:
        inside = _inside_rotated(torch.cat([truth[..., :2], sides, truth[..., 4:]], 2), points)
        overlap = probiou(truth[:, :, None], boxes[:, None], _OVERLAP_EPS)
    else:
        inside = _inside_upright((truth[..., :2] + truth[..., 2:]) / 2, sides, points)
        overlap = penalised_iou(truth[:, :, None], boxes[:, None], "aspect", _OVERLAP_EPS)
    inside = inside & valid[..., None]
    overlap = overlap.clamp(min=0).where(inside, 0)
    score = scores.transpose(1, 2).gather(1, labels[..., None].expand_as(overlap))
    metric = (score**alpha * overlap**beta).where(inside, 0)

    claims = _among_best(metric, topk, ties_as_topk) & inside
    objects = torch.arange(truth.shape[1], device=truth.device)[:, None]
    owns = torch.where(claims.sum(1, keepdim=True) > 1, objects == overlap.argmax(1, keepdim=True), claims)
    if final_topk is not None:
        owns = owns & _among_best(metric.where(owns, 0), final_topk, ties_as_topk)

    best_overlap, best_metric = (pad(each.where(owns, 0), (0, 1)).amax(2, keepdim=True) for each in (overlap, metric))
    weights = (metric * best_overlap / (best_metric + eps)).where(owns & (best_metric + eps != 0), 0)
    return (owns * (objects + 1)).sum(1) - 1, weights.sum(1)


def _among_best(metric: Tensor, count: int, ties_as_topk: bool) -> Tensor:
    if ties_as_topk and metric.is_cpu:
        best = metric.topk(min(count, metric.shape[2])).indices
        return torch.zeros_like(metric, dtype=torch.bool).scatter(2, best, torch.ones_like(best, dtype=torch.bool))
    order = metric.sort(dim=2, descending=True, stable=True).indices
    is_early = torch.arange(metric.shape[2], device=metric.device) < count
    return torch.zeros_like(metric, dtype=torch.bool).scatter(2, order, is_early.expand_as(order))


def _inside_upright(centres: Tensor, sides: Tensor, points: Tensor) -> Tensor:
    centre, reach = centres[:, :, None], sides[:, :, None] / 2
    return ((points > centre - reach) & (points < centre + reach)).all(3)


def _inside_rotated(truth: Tensor, points: Tensor) -> Tensor:
    width, height, cos, sin = straightened(truth[:, :, None])
    dx, dy = (points - truth[:, :, None, :2]).unbind(3)
    return ((dx * cos - dy * sin).abs() <= width / 2) & ((dx * sin + dy * cos).abs() <= height / 2)
