"""Reads the arguments that the matchers and criteria of DETR's family take, and makes tiny ones for probes."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Sample, float_dtype, is_autocast, is_named, require
from mylib.compat.clients._set_matching import Objects, require_plain_numbers, sample_boxes

Outputs = Mapping[str, Any]
Targets = Sequence[Mapping[str, Tensor]]

DETR, DEFORMABLE, RT_DETR, D_FINE = (
    f"transformers.loss.loss_{name}" for name in ("for_object_detection", "deformable_detr", "rt_detr", "d_fine")
)
IMPROPER = "for boxes that are inverted or not finite"

SAMPLE_SIZES, SAMPLE_QUERIES, SAMPLE_CLASSES = (2, 0, 7), 6, 3
SAMPLE_CONFIG = SimpleNamespace(
    **{"matcher_class_cost": 2.0, "matcher_bbox_cost": 1.5, "matcher_giou_cost": 2.5, "use_focal_loss": True},
    **{"matcher_alpha": 0.3, "matcher_gamma": 1.5, "focal_loss_alpha": 0.7, "focal_loss_gamma": 2.5},
    **{"weight_loss_vfl": 1.5, "weight_loss_bbox": 5.0, "weight_loss_giou": 2.0, "eos_coefficient": 0.1},
    **{"weight_loss_fgl": 0.2, "weight_loss_ddf": 3.0, "max_num_bins": 6, "reg_scale": 3.0, "up": 0.4},
    num_labels=SAMPLE_CLASSES,
)


def sample_outputs(sample: Sample, queries: int = SAMPLE_QUERIES, classes: int = SAMPLE_CLASSES) -> dict[str, Any]:
    logits, boxes = (
        2 * sample.randn(len(SAMPLE_SIZES), queries, classes),
        sample_boxes(sample, len(SAMPLE_SIZES), queries),
    )
    return {"logits": logits.requires_grad_(), "pred_boxes": boxes.requires_grad_()}


def sample_targets(sample: Sample) -> list[dict[str, Tensor]]:
    return [{"class_labels": sample.randint(SAMPLE_CLASSES, n), "boxes": sample_boxes(sample, n)} for n in SAMPLE_SIZES]


def objects_in(targets: Targets) -> Objects:
    boxes, labels = ([target[key] for target in targets] for key in ("boxes", "class_labels"))
    sizes = [len(each) for each in boxes]
    require(sizes and sizes == [len(each) for each in labels], "for targets without a label for each box")
    return Objects.padded(torch.cat(boxes), torch.cat(labels), sizes)


def stacked(layers: Sequence[Outputs], key: str) -> Tensor:
    tensors: list[Any] = [layer.get(key) for layer in layers]
    alike = all(isinstance(tensor, Tensor) and tensor.shape == tensors[0].shape for tensor in tensors)
    require(alike and tensors[0].dim() == 3, f"for layers whose {key} differ in shape")
    require(is_autocast(tensors[0]) or len({each.dtype for each in tensors}) == 1, "for layers of several dtypes")
    return torch.stack(tensors) if len(tensors) > 1 else tensors[0][None]


def are_proper(*boxes: Tensor) -> Tensor:
    """transformers raises an error for the others, which is how a user learns that training has diverged."""
    rows = torch.cat([each.detach().flatten(0, -2) for each in boxes])
    return (rows.abs() < torch.inf).all() & (rows[:, 2:] >= 0).all()


def cost_weights(matcher: Any) -> dict[str, Any]:
    require_plain_numbers(matcher.class_cost, matcher.bbox_cost, matcher.giou_cost)
    return {"class_weight": matcher.class_cost, "l1_weight": matcher.bbox_cost, "giou_weight": matcher.giou_cost}


def matching_costs(matcher: Any, logits: Tensor, boxes: Tensor, objects: Objects, **options: Any) -> Tensor:
    float_dtype(logits, boxes, objects.boxes)
    weights = cost_weights(matcher)
    return ops.detr_matching_cost(logits, boxes, objects.boxes, objects.labels, objects.counts, **weights | options)


def rt_detr_class_cost(matcher: Any) -> dict[str, Any]:
    require_plain_numbers(matcher.alpha, matcher.gamma)
    return {"alpha": matcher.alpha, "gamma": matcher.gamma} if matcher.use_focal_loss else {"class_cost": "softmax"}


def matches_by(matcher: Any, logits: Tensor, boxes: Tensor, objects: Objects) -> Tensor:
    """What a criterion's matcher would give, for all layers."""
    forward = getattr(type(matcher), "forward", None)
    if is_named(forward, f"{RT_DETR}.RTDetrHungarianMatcher.forward"):
        options = rt_detr_class_cost(matcher)
    elif is_named(forward, f"{DETR}.HungarianMatcher.forward"):
        options = {"class_cost": "softmax"}
    else:
        is_focal = is_named(forward, f"{DEFORMABLE}.DeformableDetrHungarianMatcher.forward")
        require(is_focal, f"for a {type(matcher).__name__}")
        options = {}
    return ops.linear_assignment(matching_costs(matcher, logits, boxes, objects, **options), objects.counts)


def has_steps_of(criterion: Any, owner: str, *steps: str) -> bool:
    """Whether these methods are that class's. Other models' criteria inherit some, and replace others."""
    return all(is_named(getattr(type(criterion), step, None), f"{owner}.{step}") for step in steps)
