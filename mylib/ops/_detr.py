"""DETR's matching cost and losses, for all layers of a decoder at once."""

import torch
from torch import Tensor, where
from torch.nn.functional import pad

from mylib.ops._box_formulas import areas, penalised_iou, ratio
from mylib.ops._definition import compute_dtype, definition

__all__ = ["detr_losses", "detr_matching_cost"]

_PROBABILITY_FLOOR = 1e-8  # Deformable DETR adds this to each probability


def detr_matching_cost(
    logits: Tensor,
    boxes: Tensor,
    truth: Tensor,
    labels: Tensor,
    counts: Tensor | None = None,
    class_cost: str = "focal",
    class_weight: float = 1.0,
    l1_weight: float = 1.0,
    giou_weight: float = 1.0,
    alpha: float = 0.25,
    gamma: float = 2.0,
    eps: float = 0.0,
) -> Tensor:
    """The cost of matching each query to each object of its own image, ready for `linear_assignment`.

    Args:
        logits: [L, B, Q, C], for L layers, B images, Q queries and C classes.
        boxes: [L, B, Q, 4] as (cx, cy, w, h).
        truth: [B, T, 4], the true boxes, padded.
        labels: [B, T], their integer classes.
        counts: [B], how many objects each image has. By default all have T.
        class_cost: "focal", as in Deformable DETR, or "softmax", which is minus the class's probability.
        class_weight: the class cost's weight.
        l1_weight: that of the boxes' L1 distance.
        giou_weight: that of minus their GIoU.
        alpha: the focal cost's weight of a present class, against 1 - alpha for an absent one.
        gamma: the focal cost's exponent.
        eps: added to the areas that the GIoU divides by.

    Returns:
        [L, B, Q, T], with 0 for padding. It is float64 if an input is, and otherwise float32. It has no gradient.
    """
    return torch.ops.mylib.detr_matching_cost(
        logits, boxes, truth, labels, counts, class_cost, class_weight, l1_weight, giou_weight, alpha, gamma, eps
    )


def detr_losses(
    logits: Tensor,
    boxes: Tensor,
    truth: Tensor,
    labels: Tensor,
    matches: Tensor,
    class_loss: str = "focal",
    alpha: float = 0.25,
    gamma: float = 2.0,
    detach_focus: bool = False,
    background_weight: float = 0.1,
    eps: float = 0.0,
) -> Tensor:
    """Each layer's class loss over all queries, and its L1 and GIoU losses over the matched ones.

    Args:
        logits: [L, B, Q, C], for L layers, B images, Q queries and C classes.
        boxes: [L, B, Q, 4] as (cx, cy, w, h).
        truth: [B, T, 4], the true boxes, padded.
        labels: [B, T], their integer classes.
        matches: [L, B, T], each object's query, or -1. A query that is named twice belongs to the first object.
        class_loss: "focal", "varifocal", or "cross_entropy", whose last class means no object.
        alpha: in the focal loss, the weight of a present class against 1 - alpha for an absent one, or -1 for no
            weights. In the varifocal loss, the weight of an absent class.
        gamma: the exponent of the focus, the factor that scales down a logit that is already right.
        detach_focus: whether derivatives take the focus as a constant.
        background_weight: in the cross-entropy, the weight of the last class.
        eps: added to the areas that the IoU and the GIoU divide by.

    Returns:
        [L, 3]: the sums of the class loss, of the L1 loss and of 1 - GIoU. They are float64 if an input is, and
        otherwise float32. `logits` and `boxes` get gradients.
    """
    return torch.ops.mylib.detr_losses(
        logits, boxes, truth, labels, matches, class_loss, alpha, gamma, detach_focus, background_weight, eps
    )


@definition("detr_matching_cost")
def _detr_matching_cost(
    logits: Tensor,
    boxes: Tensor,
    truth: Tensor,
    labels: Tensor,
    counts: Tensor | None,
    class_cost: str,
    class_weight: float,
    l1_weight: float,
    giou_weight: float,
    alpha: float,
    gamma: float,
    eps: float,
) -> Tensor:
    dtype = compute_dtype(logits, boxes, truth)
    logits, boxes, truth = (tensor.detach().to(dtype) for tensor in (logits, boxes, truth))
    # One more object keeps the tensors from being empty, which some runtimes cannot broadcast.
    places = torch.arange(labels.shape[1] + 1, device=labels.device)
    valid = places < (labels.shape[1] if counts is None else counts.long()[:, None])
    truth, labels = pad(truth, (0, 0, 0, 1)), where(valid, pad(labels.long(), (0, 1)), 0)
    classes = labels[None, :, None].expand(logits.shape[0], -1, logits.shape[2], -1)
    if class_cost == "softmax":
        of_class = -logits.softmax(3).gather(3, classes)
    else:
        chosen = logits.gather(3, classes)
        yes, no = (-_softplus(-chosen)).exp(), (-_softplus(chosen)).exp()
        absent, present = yes**gamma * (no + _PROBABILITY_FLOOR).log(), no**gamma * (yes + _PROBABILITY_FLOOR).log()
        of_class = (1 - alpha) * absent - alpha * present
    boxes, truth = boxes[:, :, :, None], truth[None, :, None]
    costs = l1_weight * (boxes - truth).abs().sum(4) + class_weight * of_class - giou_weight * _giou(boxes, truth, eps)
    return where(valid.unsqueeze(-2), costs, 0.0)[..., :-1].contiguous()


@definition("detr_losses")
def _detr_losses(
    logits: Tensor,
    boxes: Tensor,
    truth: Tensor,
    labels: Tensor,
    matches: Tensor,
    class_loss: str,
    alpha: float,
    gamma: float,
    detach_focus: bool,
    background_weight: float,
    eps: float,
) -> Tensor:
    dtype, device = compute_dtype(logits, boxes, truth), logits.device
    objects, background = truth.shape[1], logits.shape[3] - 1
    # A query without an object gets one more, whose box is all zeros, and so is its own.
    claims = pad(matches.long(), (0, 1))[:, :, None] == torch.arange(logits.shape[2], device=device)[:, None]
    owners = where(claims, torch.arange(objects + 1, device=device), objects).amin(3)
    matched, layers = owners < objects, logits.shape[0]
    truth = pad(truth.detach().to(dtype), (0, 0, 0, 1))[None].expand(layers, -1, -1, -1)
    truth = truth.gather(2, owners[..., None].expand(-1, -1, -1, 4))
    labels = where(matched, pad(labels.long(), (0, 1))[None].expand(layers, -1, -1).gather(2, owners), background)
    logits, boxes = logits.to(dtype), where(matched[..., None], boxes.to(dtype), 0.0)

    if class_loss == "cross_entropy":
        entropy = -logits.log_softmax(3).gather(3, labels[..., None])[..., 0]
        of_class = where(labels == background, background_weight * entropy, entropy)
    else:
        present = matched[..., None] & (labels[..., None] == torch.arange(logits.shape[3], device=device))
        if class_loss == "focal":
            losses = _absent_class_loss(where(present, -logits, logits), gamma, detach_focus)
            losses = losses if alpha < 0 else where(present, alpha * losses, (1 - alpha) * losses)
        else:
            shared, area1, area2 = areas(_corners(boxes.detach()), _corners(truth))
            iou = where(present, ratio(shared, area1 + area2 - shared + eps)[..., None], 0.0)
            aimed = iou * (iou * _softplus(-logits) + (1 - iou) * _softplus(logits))
            losses = where(present, aimed, alpha * _absent_class_loss(logits, gamma, detach_focus))
        of_class = losses.sum(3)
    giou = _giou(boxes, truth, eps)
    giou = giou + 0 * giou.detach() * boxes.sum(3)  # a NaN reaches the gradient of the whole box
    terms = [of_class, (boxes - truth).abs().sum(3), where(matched, 1 - giou, 0.0)]
    return torch.stack(terms, 3).sum((1, 2))


def _softplus(logits: Tensor) -> Tensor:
    """Accurate for any logit, and with the right derivatives at 0."""
    return where(logits < 0, 0.0, logits) + where(logits < 0, logits, -logits).exp().log1p()


def _absent_class_loss(logits: Tensor, gamma: float, detach_focus: bool) -> Tensor:
    focus = (-gamma * _softplus(-logits)).exp() if gamma else torch.ones_like(logits)
    return (focus.detach() if detach_focus else focus) * _softplus(logits)


def _corners(boxes: Tensor) -> Tensor:
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def _giou(boxes: Tensor, truth: Tensor, eps: float) -> Tensor:
    return penalised_iou(_corners(boxes), _corners(truth), "hull", eps, for_loss=True)
