"""D-FINE's losses on the distributions of each box's four edges, for several layers at once.

Padding gets a weight of 0 where the original would list the matched queries, so no size depends on a value.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import require, widened, widened_on_cuda
from mylib.compat.clients._set_matching import Objects, require_float32_losses, require_plain_numbers, separated
from mylib.compat.clients.transformers._detr_calls import Outputs, stacked

_TEMPERATURE = 5


class LocalLosses:
    """The fine-grained loss against the true edges, and the distillation of the last layer, which is the teacher."""

    def __init__(
        self, criterion: Any, layers: Sequence[Outputs], boxes: Tensor, objects: Objects, matches: Tensor, divisor: int
    ) -> None:
        bins, corners = criterion.max_num_bins, stacked(layers, "pred_corners")
        teacher, scores = (_shared_or_stacked(layers, key).detach() for key in ("teacher_corners", "teacher_logits"))
        references = stacked(layers, "ref_points").detach()
        require_plain_numbers(criterion.reg_scale)
        require_float32_losses(objects.boxes, corners, teacher, references)
        require(bins >= 4 and bins % 2 == 0, "for an odd or tiny max_num_bins")
        fits = corners.shape == (*boxes.shape[:3], 4 * (bins + 1)) and references.shape == boxes.shape
        require(fits and teacher.shape[1:] == corners.shape[1:], "for corners of another shape")
        self._corners, self.is_teacher = corners, (corners == teacher).flatten(1).all(1)

        def of_matched(tensor: Tensor) -> Tensor:
            return tensor.gather(2, matches.clamp(min=0)[..., None].expand(-1, -1, -1, tensor.shape[3]))

        truth, logits = widened(objects.boxes), widened(corners)
        iou = ops.box_iou(of_matched(widened(boxes.detach())), truth.expand(*matches.shape, 4), "cxcywh", paired=True)
        entropies = _edge_entropies(criterion, of_matched(logits), of_matched(widened(references)), truth)
        fine = (entropies * iou).where(matches >= 0, 0).sum((1, 2)) * (criterion.weight_dict["loss_fgl"] / divisor)

        # The mean over the matched queries and that over the others are mixed by the square roots of their numbers.
        queries, matched = corners.shape[2], objects.matched_by(corners.shape[2])
        roots = [math.sqrt(count) for count in (matched, corners.shape[1] * queries - matched)]
        scale = criterion.weight_dict["loss_ddf"] * _TEMPERATURE**2 / (4 * sum(roots))
        if_matched, if_not = (scale / root if root else 0.0 for root in roots)
        weights = (if_not * widened(scores.amax(3)).sigmoid()).expand(corners.shape[:3])
        with_spare = torch.nn.functional.pad(weights, (0, 1))  # where the padding is written
        weights = with_spare.scatter(2, matches % (queries + 1), (if_matched * iou).to(weights))[..., :-1]
        distilled = (weights * _divergences(logits, widened(teacher))).sum((1, 2))
        self._terms = torch.stack([fine, distilled], 1)

    def terms(self, is_teacher: Iterator[bool]) -> list[Tensor]:
        """Two for each layer. It takes the values of `self.is_teacher`, which the caller has read from the device."""
        terms = separated(self._terms)
        for index in range(1, len(terms), 2):
            if next(is_teacher):
                terms[index] = (0 * terms[index]).to(widened_on_cuda(self._corners.dtype, self._corners))
        return terms


def _shared_or_stacked(layers: Sequence[Outputs], key: str) -> Tensor:
    return stacked(layers[:1] if all(layer.get(key) is layers[0].get(key) for layer in layers) else layers, key)


def _bin_offsets(criterion: Any) -> Tensor:
    """How far each bin moves an edge. The steps grow geometrically away from 0, and the outermost bin doubles."""
    reach, half = criterion.up[:1].detach().abs() * abs(criterion.reg_scale), criterion.max_num_bins // 2
    exponents = torch.arange(half, device=reach.device, dtype=reach.dtype) / (half - 1)
    outward = torch.cat([(reach + 1) ** exponents - 1, 2 * reach])
    return torch.cat([-outward[1:].flip(0), outward])


def _edge_entropies(criterion: Any, logits: Tensor, references: Tensor, truth: Tensor) -> Tensor:
    """Each pair's cross-entropy against the two bins around each true edge, summed over its edges."""
    offsets, scale = _bin_offsets(criterion).to(truth.dtype), abs(criterion.reg_scale)
    centres, units = references[..., :2], references[..., 2:] / scale + 1e-16
    low, high = truth[..., :2] - truth[..., 2:] / 2, truth[..., :2] + truth[..., 2:] / 2
    edges = torch.cat([(centres - low) / units, (high - centres) / units], 3)[..., None] - scale / 2
    below = torch.searchsorted(offsets[1:-1], edges, right=True)
    share = ((edges - offsets[below]) / offsets.diff()[below]).clamp(0, 1)
    logs = logits.unflatten(3, (4, len(offsets))).log_softmax(4)
    return -torch.lerp(logs.gather(4, below), logs.gather(4, below + 1), share).sum((3, 4))


def _divergences(logits: Tensor, teacher: Tensor) -> Tensor:
    """Each query's Kullback-Leibler divergence from the teacher's softened distributions, summed over its edges."""
    mine, theirs = ((each / _TEMPERATURE).unflatten(3, (4, -1)).log_softmax(4) for each in (logits, teacher))
    return (theirs.exp() * (theirs - mine)).sum((3, 4))
