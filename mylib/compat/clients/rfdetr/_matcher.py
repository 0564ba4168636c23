"""The matcher. Boxes alone are matched whole; with masks or keypoints, rfdetr computes the costs and mylib assigns."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, replaces, require
from mylib.compat.clients._set_matching import Objects, Padding, index_pairs, require_plain_numbers, sample_boxes

Outputs = dict[str, Any]
Targets = list[dict[str, Any]]
Pairs = list[tuple[Tensor, Tensor]]

_MATCHER = "rfdetr.models.matcher"
_OPTIONS: dict[str, Any] = {"eager_only": True, "keeps": ["_focal_classification_cost"]}
_LEAST_UNION = 1e-7  # rfdetr divides by no less
_SIZES = (3, 0, 8)


def _require_whole_groups(queries: int, groups: int) -> None:
    require(groups > 0 and queries % groups == 0, "for queries that do not divide into the groups")


@torch.no_grad()
def _match(matcher: Any, layers: Sequence[Outputs], targets: Targets, groups: int) -> list[Pairs]:
    with_more = "masks" in targets[0] or ("keypoints" in targets[0] and any("pred_keypoints" in o for o in layers))
    require(not with_more and "valid" not in targets[0], "for masks, keypoints or padded targets")
    images, queries, classes = shape = layers[0]["pred_logits"].shape
    alike = all(o["pred_logits"].shape == shape and o["pred_boxes"].shape == (images, queries, 4) for o in layers)
    require(alike and len(targets) == images and shape.numel(), "for layers or targets of other shapes")
    require_plain_numbers(matcher.cost_class, matcher.cost_bbox, matcher.cost_giou)
    _require_whole_groups(queries, groups)
    truth, labels = (torch.cat([target[name] for target in targets]) for name in ("boxes", "labels"))
    boxes = torch.stack([outputs["pred_boxes"] for outputs in layers])
    require(float_dtype(boxes, truth) != torch.float64 and labels.dtype == torch.int64, "for other dtypes than usual")
    objects = Objects.padded(truth, labels, [len(target["boxes"]) for target in targets])

    # The operator's focal cost has a floor under its probabilities, and rfdetr's has none. So it only sees the boxes.
    no_class = boxes.new_zeros(*boxes.shape[:3], 1), boxes, objects.boxes, torch.zeros_like(objects.labels)
    costs = ops.detr_matching_cost(*no_class, objects.counts, "softmax", 0.0, matcher.cost_bbox, matcher.cost_giou)
    columns = objects.labels.clamp(0, classes - 1)[:, None].expand(-1, queries, -1)
    for of_layer, outputs in zip(costs, layers, strict=True):
        class_costs = matcher._focal_classification_cost(outputs["pred_logits"].gather(2, columns))
        of_layer.add_(class_costs, alpha=matcher.cost_class)

    proper = (boxes[..., 2:].amin() >= 0) & (truth[:, 2:] >= 0).all() & ((labels >= 0) & (labels < classes)).all()
    large = (boxes[..., 2] * boxes[..., 3] >= _LEAST_UNION).all() | (truth[:, 2] * truth[:, 3] >= _LEAST_UNION).all()
    require(proper & large & costs.sum().isfinite(), "for costs that are not finite, or improper boxes or labels")
    pairs = index_pairs(costs.flatten(0, 1), objects.counts.repeat(len(layers)), [*objects.sizes] * len(layers), groups)
    return [pairs[start : start + images] for start in range(0, len(pairs), images)]


def _layers(sample: Sample, owner: type) -> Iterator[Arguments]:
    for weights, groups in (((2.0, 1.5, 2.5, 0.3), 2), ((6.0, 0.5, 0.5, 0.25), 1)):
        layers = [{"pred_logits": 2 * sample.randn(3, 12, 4), "pred_boxes": sample_boxes(sample, 3, 12)} for _ in "ab"]
        targets = [{"boxes": sample_boxes(sample, size), "labels": sample.randint(4, size)} for size in _SIZES]
        call = {"self": owner(*weights), "targets": targets, "group_detr": groups}
        yield call | {"outputs": layers[0], "outputs_list": layers}


@replaces(_MATCHER, "HungarianMatcher.forward", _layers, **_OPTIONS)
def _match_one_layer(
    original: Original, self: Any, outputs: Outputs, targets: Targets, group_detr: int, target_side_safety: Any = None
) -> Pairs:
    return _match(self, [outputs], targets, group_detr)[0]


@replaces(_MATCHER, "HungarianMatcher._match_many", _layers, **_OPTIONS)
def _match_all_layers(
    original: Original,
    self: Any,
    outputs_list: list[Outputs],
    targets: Targets,
    group_detr: int,
    target_side_safety: Any = None,
) -> list[Pairs] | None:
    box_dtypes = {outputs["pred_boxes"].dtype for outputs in outputs_list} | {each["boxes"].dtype for each in targets}
    alike = len(box_dtypes) == len({outputs["pred_logits"].dtype for outputs in outputs_list}) == 1
    several = len(outputs_list) > 1 and len(targets) > 1 and any(len(each["boxes"]) for each in targets)
    if not alike:
        return None  # this asks rfdetr to match each layer by itself, which is switched too
    require(several, "where rfdetr goes on to match each layer by itself")
    return _match(self, outputs_list, targets, group_detr)


def _costs(sample: Sample, owner: type) -> Iterator[Arguments]:
    yield {"cost_matrix": sample.randn(12, sum(_SIZES)), "sizes": list(_SIZES), "group_detr": 2}


@replaces(_MATCHER, "HungarianMatcher._assign_compact_cost_matrix", _costs, eager_only=True)
def _assign(original: Original, cost_matrix: Tensor, sizes: list[int], group_detr: int) -> Pairs:
    """The images' columns follow each other."""
    _require_whole_groups(len(cost_matrix), group_detr)
    require(cost_matrix.shape[1] == sum(sizes), "for costs that do not fit the sizes")
    index, counts = Padding.of(sizes, cost_matrix.device)
    return index_pairs(cost_matrix.T[index].mT, counts, sizes, group_detr)
