"""Slow, plain versions of the operators that have no definition, to check their CPU kernels against."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from mylib.ops._definition import definition_of


def _greedy(overlaps: Tensor, scores: Tensor, threshold: float) -> Tensor:
    kept, is_suppressed = [], torch.zeros_like(scores, dtype=torch.bool)
    for index in scores.argsort(descending=True).tolist():
        if not is_suppressed[index]:
            kept.append(index)
            is_suppressed |= overlaps[index] > threshold
    return torch.tensor(kept)


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return _greedy(definition_of("box_iou")(boxes, boxes), scores, threshold)


def batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    return _greedy(definition_of("box_iou")(boxes, boxes) * (classes[:, None] == classes), scores, threshold)


def mask_nms(masks: Tensor, scores: Tensor, threshold: float) -> Tensor:
    return _greedy(definition_of("mask_iou")(masks, masks), scores, threshold)


def connected_components(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Each pixel takes the greatest number among its neighbours, until a component has that of its first pixel."""
    labels, areas = torch.zeros(2, *masks.shape, dtype=torch.int32)
    for mask, own_labels, own_areas in zip(masks, labels, areas, strict=True):
        numbers = torch.arange(mask.numel(), 0, -1, dtype=torch.float64).view(1, *mask.shape) * mask
        while not torch.equal(spread := max_pool2d(numbers, 3, 1, 1) * mask, numbers):
            numbers = spread
        _, ranks, counts = (-numbers[0][mask]).unique(return_inverse=True, return_counts=True)
        own_labels[mask], own_areas[mask] = ranks.int() + 1, counts[ranks].int()
    return labels, areas


def encode_rle(masks: Tensor, compressed: bool = False) -> list[dict[str, Any]]:
    """Uncompressed, for masks whose first pixel is clear."""
    runs = (itertools.groupby(mask.T.flatten().tolist()) for mask in masks)
    return [{"size": list(masks.shape[1:]), "counts": [len(list(run)) for _, run in each]} for each in runs]


def nms_groups(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    kept = nms(boxes, scores, threshold)
    return kept[(definition_of("box_iou")(boxes, boxes[kept]) > threshold).byte().argmax(1)]


def linear_assignment(costs: Tensor) -> Tensor:
    """For a batch of matrices with few columns: tries every choice among each column's cheapest rows."""
    columns = torch.arange(costs.shape[2])
    best = []
    for matrix in costs:
        choices = torch.cartesian_prod(*matrix.topk(len(columns), 0, largest=False).indices.T)
        choices = choices[(choices.sort(1).values.diff(dim=1) > 0).all(1)]
        best.append(choices[matrix[choices, columns].sum(1).argmin()])
    return torch.stack(best)
