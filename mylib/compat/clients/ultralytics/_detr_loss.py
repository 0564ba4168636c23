"""RT-DETR's loss, for all layers at once and with no read from the device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, is_named, replaces, require
from mylib.compat.clients._set_matching import (
    Objects,
    Padding,
    require_float32_losses,
    require_plain_numbers,
    sample_boxes,
    sent_to,
    separated,
)
from mylib.compat.clients.ultralytics._boxes import EPS

_MODULE, _LOSSES = "ultralytics.models.utils.loss", "ultralytics.utils.loss"
_TERMS = ("class", "bbox", "giou")


def _criterion_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    given = [(torch.tensor([4, 1], device="cpu"), torch.tensor(pair, device="cpu")) for pair in ([1, 1], [2, 8])]
    for sizes, use_vfl, indices in [([2, 7], True, None), ([2, 7], True, given), ([3, 0], False, None)]:
        yield {
            "self": owner(3, {"class": 1.5, "bbox": 4.0, "giou": 2.5}, use_vfl=use_vfl),
            "pred_bboxes": sample_boxes(sample, 3, 2, 6).requires_grad_(),
            "pred_scores": (2 * sample.randn(3, 2, 6, 3)).requires_grad_(),
            "batch": {
                "cls": sample.randint(3, sum(sizes)),
                "bboxes": sample_boxes(sample, sum(sizes)),
                "gt_groups": sizes,
            },
            "postfix": "_dn" if indices else "",
            "match_indices": indices,
        }


@replaces(_MODULE, "DETRLoss.forward", _criterion_calls, eager_only=True)
def _losses(
    original: Original,
    self: Any,
    pred_bboxes: Tensor,
    pred_scores: Tensor,
    batch: dict[str, Any],
    postfix: str,
    match_indices: Sequence[tuple[Tensor, Tensor]] | None = None,
    **rest: Any,
) -> dict[str, Tensor]:
    truth, labels, gains = batch["bboxes"], batch["cls"], [self.loss_gain.get(name) for name in _TERMS]
    require(not rest, f"for {', '.join(rest)}")
    require(truth.dtype != torch.float64, "for float64, which the original sums in float32")
    require_float32_losses(truth, pred_bboxes, pred_scores)
    require(pred_scores.dim() == 4 and pred_scores.numel() and pred_scores.shape[3] == self.nc, "for other scores")
    require_plain_numbers(*gains)
    logits, boxes = (pred_scores, pred_bboxes) if self.aux_loss else (pred_scores[-1:], pred_bboxes[-1:])
    if match_indices is None:
        require(not self.use_uni_match, "for use_uni_match=True")
        objects = Objects.padded(truth, labels, batch["gt_groups"])
        matches = _match(self.matcher, logits, boxes, objects)
    else:
        objects, matches = _given_pairs(match_indices, truth, labels)
    pairs = objects.matched_by(logits.shape[2])
    matches = matches.expand(len(logits), -1, -1)
    sums = ops.detr_losses(logits, boxes, objects.boxes, objects.labels, matches, eps=EPS, **_class_loss(self, pairs))
    sums = sums * sent_to(sums.device, [gain / max(pairs, 1) for gain in gains], sums.dtype)

    self.device = pred_bboxes.device
    names = [f"loss_{name}{kind}{postfix}" for kind in ("", "_aux")[: 1 + bool(self.aux_loss)] for name in _TERMS]
    return dict(zip(names, separated(torch.cat([sums[-1], sums[:-1].sum(0)])), strict=False))


def _match(matcher: Any, logits: Tensor, boxes: Tensor, objects: Objects) -> Tensor:
    is_plain = is_named(
        getattr(type(matcher), "forward", None), "ultralytics.models.utils.ops.HungarianMatcher.forward"
    )
    require(is_plain and not getattr(matcher, "with_mask", False), "for another matcher")
    of_class, l1, giou = (matcher.cost_gain.get(name) for name in _TERMS)
    require_plain_numbers(of_class, l1, giou, matcher.alpha, matcher.gamma)
    kind = "focal" if matcher.use_fl else "softmax"
    costs = ops.detr_matching_cost(
        logits, boxes, *objects[:3], kind, of_class, l1, giou, matcher.alpha, matcher.gamma, EPS
    )
    # ultralytics puts 0 for a cost that is not finite, and its costs are higher than these by the GIoU's weight.
    return ops.linear_assignment(costs.nan_to_num_(-giou, -giou, -giou), objects.counts)


def _given_pairs(pairs: Sequence[tuple[Tensor, Tensor]], truth: Tensor, labels: Tensor) -> tuple[Objects, Tensor]:
    """Denoising names each query's object, in tensors on the CPU."""
    require(pairs and all(indices.is_cpu for pair in pairs for indices in pair), "for matches that are not on the CPU")
    sizes = [len(queries) for queries, _ in pairs]
    for queries, objects in pairs:
        distinct = {query for query in queries.numpy().tolist() if query >= 0}
        require(len(distinct) == len(queries) == len(objects), "for a query with several objects, or a negative index")
    queries, objects = (sent_to(truth.device, torch.cat(column)) for column in zip(*pairs, strict=True))
    return Objects.padded(truth[objects], labels[objects], sizes), Padding.of(sizes, truth.device).of_queries(queries)


def _class_loss(criterion: Any, pairs: int) -> dict[str, Any]:
    require(criterion.fl, "for use_fl=False")
    is_varifocal = bool(pairs and criterion.vfl)
    loss, kind = (criterion.vfl, "VarifocalLoss") if is_varifocal else (criterion.fl, "FocalLoss")
    require(is_named(getattr(type(loss), "forward", None), f"{_LOSSES}.{kind}.forward"), "for another class loss")
    alpha = loss.alpha
    if isinstance(alpha, Tensor):
        require(alpha.numel() == 1 and not alpha.requires_grad, "for an alpha of each class")
        alpha = alpha.item()
    require_plain_numbers(alpha, loss.gamma)
    if is_varifocal:
        return {"class_loss": "varifocal", "alpha": alpha, "gamma": loss.gamma}
    return {"class_loss": "focal", "alpha": alpha if alpha > 0 else -1.0, "gamma": loss.gamma}
