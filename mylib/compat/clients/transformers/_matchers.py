"""The Hungarian matchers. Costs are computed only within each image, and only the matches leave the device."""

import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require, widened
from mylib.compat.clients._set_matching import Objects, index_pairs, sent_to
from mylib.compat.clients.transformers import _detr_calls as calls
from mylib.compat.clients.transformers._detr_calls import Outputs, Targets

Pairs = list[tuple[Tensor, Tensor]]

_LW_DETR, _RF_DETR = "transformers.loss.loss_lw_detr", "transformers.loss.loss_rf_detr"
_MASK2FORMER = "transformers.models.mask2former.modeling_mask2former"
_MASK_STEPS = ("sample_point", "pair_wise_sigmoid_cross_entropy_loss", "pair_wise_dice_loss")


def _box_costs(matcher: Any, outputs: Outputs, objects: Objects, **options: Any) -> Tensor:
    logits, boxes = calls.stacked([outputs], "logits"), calls.stacked([outputs], "pred_boxes")
    require(calls.are_proper(boxes, objects.boxes), calls.IMPROPER)
    return calls.matching_costs(matcher, logits, boxes, objects, **options)[0]


def _match_boxes(matcher: Any, outputs: Outputs, targets: Targets, groups: int = 1, **options: Any) -> Pairs:
    objects = calls.objects_in(targets)
    return index_pairs(_box_costs(matcher, outputs, objects, **options), objects.counts, objects.sizes, groups)


def _padded(costs: Sequence[Tensor]) -> Tensor:
    """[B, Q, T] from each image's [Q, T]."""
    return pad_sequence([each.T for each in costs], batch_first=True).mT


def _box_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    for weights in [(2.0, 1.5, 2.5), (6.0, 0.5, 0.5)]:
        outputs, targets = calls.sample_outputs(sample, 13), calls.sample_targets(sample)
        yield {"self": owner(*weights), "outputs": outputs, "targets": targets, "group_detr": 2}


@replaces(calls.DETR, "HungarianMatcher.forward", _box_calls, eager_only=True)
def _match_by_softmax(original: Original, self: Any, outputs: Outputs, targets: Targets) -> Pairs:
    return _match_boxes(self, outputs, targets, class_cost="softmax")


@replaces(calls.DEFORMABLE, "DeformableDetrHungarianMatcher.forward", _box_calls, eager_only=True)
@replaces(f"{_LW_DETR}*", "LwDetrHungarianMatcher.forward", _box_calls, eager_only=True)
def _match_by_focal_cost(
    original: Original, self: Any, outputs: Outputs, targets: Targets, group_detr: int = 1
) -> Pairs:
    """RF-DETR detects with LW-DETR's matcher."""
    return _match_boxes(self, outputs, targets, group_detr)


def _rt_detr_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    for use_focal_loss in (True, False):
        matcher = owner(SimpleNamespace(**vars(calls.SAMPLE_CONFIG) | {"use_focal_loss": use_focal_loss}))
        yield {"self": matcher, "outputs": calls.sample_outputs(sample, 13), "targets": calls.sample_targets(sample)}


@replaces(calls.RT_DETR, "RTDetrHungarianMatcher.forward", _rt_detr_calls, eager_only=True)
def _match_as_configured(original: Original, self: Any, outputs: Outputs, targets: Targets) -> Pairs:
    return _match_boxes(self, outputs, targets, **calls.rt_detr_class_cost(self))


def _phrase_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    for call in _box_calls(sample, owner):
        tokens = torch.tensor([[1.0, 1, 0], [0, 0, 1], [1, 1, 1]], dtype=torch.float32, device="cpu")
        call["outputs"]["label_maps"] = tuple(tokens.roll(image, 0) for image in range(len(call["targets"])))
        yield call


@replaces(
    "transformers.loss.loss_grounding_dino", "GroundingDinoHungarianMatcher.forward", _phrase_calls, eager_only=True
)
@torch.no_grad()
def _match_by_phrase(original: Original, self: Any, outputs: Outputs, targets: Targets) -> Pairs:
    """A class is a phrase, and costs the mean of its tokens' costs."""
    objects, logits = calls.objects_in(targets), calls.stacked([outputs], "logits")
    require(len(outputs["label_maps"]) == len(targets), "for a number of label maps other than that of the images")
    maps = [each[target["class_labels"]] for each, target in zip(outputs["label_maps"], targets, strict=True)]
    # The focal cost of each token is that of an object of its class whose box counts for nothing.
    tokens = torch.arange(logits.shape[3], device=logits.device).expand(logits.shape[1], -1)
    no_boxes = objects.boxes.new_zeros(()).expand(*tokens.shape, 4)
    of_tokens = ops.detr_matching_cost(
        logits, outputs["pred_boxes"][None], no_boxes, tokens, None, "focal", self.class_cost, 0.0, 0.0
    )[0]
    without_class = {"logits": logits.new_zeros(*logits.shape[1:3], 1), "pred_boxes": outputs["pred_boxes"]}
    costs = _box_costs(self, without_class, objects._replace(labels=torch.zeros_like(objects.labels)), class_weight=0.0)
    shares = pad_sequence(maps, batch_first=True).to(costs.dtype)
    with torch.autocast(costs.device.type, enabled=False):
        costs += of_tokens @ (shares / shares.sum(2, keepdim=True)).mT
    return index_pairs(costs, objects.counts, objects.sizes)


def _mask_costs(module: Any, mine: Tensor, theirs: Tensor, points: Tensor, **sampling: str) -> tuple[Tensor, Tensor]:
    """The cross-entropy and dice costs of one image. Its masks are sampled as channels, since they share the points."""
    require(mine.dim() == theirs.dim() == 3, "for masks that are not [N, H, W]")
    if not len(theirs):
        return mine.new_zeros(len(mine), 0), mine.new_zeros(len(mine), 0)
    theirs = module.sample_point(theirs.to(mine)[None], points, align_corners=False, **sampling)[0]
    mine = module.sample_point(mine[None], points, align_corners=False)[0]
    return module.pair_wise_sigmoid_cross_entropy_loss(mine, theirs), module.pair_wise_dice_loss(mine, theirs)


def _box_and_mask_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    outputs, targets = calls.sample_outputs(sample, 12), calls.sample_targets(sample)
    outputs["pred_masks"] = 4 * sample.randn(len(targets), 12, 4, 5)
    for target in targets:
        target["masks"] = sample.rand(len(target["boxes"]), 6, 7).round()
    yield {"self": owner(2.0, 1.5, 2.5, 8, 3.0, 6.0), "outputs": outputs, "targets": targets, "group_detr": 2}


@replaces(f"{_RF_DETR}*", "RfDetrHungarianMatcher.forward", _box_and_mask_calls, eager_only=True, keeps=_MASK_STEPS[1:])
@torch.no_grad()
def _match_boxes_and_masks(original: Original, self: Any, outputs: Outputs, targets: Targets, group_detr: int) -> Pairs:
    objects, masks = calls.objects_in(targets), outputs["pred_masks"]
    require([len(target["masks"]) for target in targets] == objects.sizes, "for targets without a mask for each box")
    costs = _box_costs(self, outputs, objects)
    # transformers takes the number of points from the size of the boxes' tensor.
    points = torch.rand(1, outputs["pred_boxes"].numel() // self.mask_point_sample_ratio, 2, device=masks.device)
    for of_image, mine, target in zip(costs, masks, targets, strict=True):
        entropy, dice = _mask_costs(sys.modules[_RF_DETR], mine, target["masks"], points, mode="nearest")
        of_image[:, : dice.shape[1]] += self.cost_mask_class * widened(entropy) + self.cost_mask_dice * widened(dice)
    return index_pairs(costs, objects.counts, objects.sizes, group_detr)


def _mask_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    images, queries = len(calls.SAMPLE_SIZES), calls.SAMPLE_QUERIES
    yield {
        "self": owner(2.0, 3.0, 6.0, 20),
        "masks_queries_logits": 4 * sample.randn(images, queries, 4, 5),
        "class_queries_logits": 2 * sample.randn(images, queries, 4),
        "mask_labels": [sample.rand(size, 6, 7).round() for size in calls.SAMPLE_SIZES],
        "class_labels": [sample.randint(3, size) for size in calls.SAMPLE_SIZES],
    }


@replaces(_MASK2FORMER, "Mask2FormerHungarianMatcher.forward", _mask_calls, eager_only=True, keeps=_MASK_STEPS[1:])
@torch.no_grad()
def _match_masks(
    original: Original,
    self: Any,
    masks_queries_logits: Tensor,
    class_queries_logits: Tensor,
    mask_labels: Sequence[Tensor],
    class_labels: Sequence[Tensor],
) -> Pairs:
    images, device, costs = len(masks_queries_logits), masks_queries_logits.device, []
    require(0 < images == len(mask_labels) == len(class_labels), "for targets of another number of images")
    probabilities = class_queries_logits.softmax(-1)
    for mine, of_class, theirs, labels in zip(
        masks_queries_logits, probabilities, mask_labels, class_labels, strict=True
    ):
        points = torch.rand(1, self.num_points, 2, device=device)
        entropy, dice = _mask_costs(sys.modules[_MASK2FORMER], mine, theirs, points)
        costs.append(self.cost_mask * entropy - self.cost_class * of_class[:, labels] + self.cost_dice * dice)
    sizes = [each.shape[1] for each in costs]
    return index_pairs(_padded([widened(each) for each in costs]), sent_to(device, sizes), sizes)
