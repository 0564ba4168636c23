"""Matches anchors and proposals to true boxes for training, without the matrix of their overlaps."""

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mylib import ops
from mylib.compat.clients import Arguments, Correction, Original, Sample, float_dtype, is_named, replaces, require

_DETECTION = "torchvision.models.detection"
_BOXES = "torchvision.ops.boxes"
_BACKGROUND, _IGNORED = -1, -2

_STRAY_BOX = "a true box that overlaps no anchor claims anchors all the same"

Targets = list[dict[str, Tensor]]


def _match(matcher: Any, similarity: Any, truth: Tensor, anchors: Tensor) -> Tensor:
    usual_matcher = is_named(type(matcher), f"{_DETECTION}._utils.Matcher") and (
        matcher.BELOW_LOW_THRESHOLD,
        matcher.BETWEEN_THRESHOLDS,
    ) == (_BACKGROUND, _IGNORED)
    require(usual_matcher, "for a matcher of its own")
    require(is_named(similarity, f"{_BOXES}.box_iou"), "for a similarity of its own")
    if not truth.numel():
        return anchors.new_full((len(anchors),), _BACKGROUND, dtype=torch.int64)
    require(len(anchors), "for an image without anchors")
    float_dtype(truth, anchors)
    thresholds = matcher.high_threshold, matcher.low_threshold
    return ops.match_boxes(truth, anchors, *thresholds, matcher.allow_low_quality_matches)[0]


def _box_iou() -> Any:
    return sys.modules[_BOXES].box_iou


def _batches(sample: Sample, owner: Any) -> Iterator[Arguments]:
    """One for all three methods. Its second image has no object."""
    truth, anchors = [sample.boxes(4), sample.boxes(0)], [sample.boxes(40), sample.boxes(3)]
    for allow_low_quality in (False, True):
        model = SimpleNamespace(
            proposal_matcher=sys.modules[f"{_DETECTION}._utils"].Matcher(0.5, 0.3, allow_low_quality),
            box_similarity=_box_iou(),
            head=SimpleNamespace(compute_loss=lambda *arguments: arguments),
        )
        call = {"self": model, "anchors": anchors, "targets": [{"boxes": boxes} for boxes in truth], "head_outputs": {}}
        yield call | {"proposals": anchors, "gt_boxes": truth, "gt_labels": [1 + sample.randint(9, n) for n in (4, 0)]}


def _has_a_stray_box(arguments: Arguments) -> bool:
    truth = arguments.get("gt_boxes") or [target["boxes"] for target in arguments["targets"]]
    images = zip(truth, arguments.get("proposals") or arguments["anchors"], strict=True)
    strays = (_overlap_nothing(_box_iou()(*image)).any() for image in images if image[0].numel())
    return arguments["self"].proposal_matcher.allow_low_quality_matches and any(strays)


def _overlap_nothing(overlaps: Tensor) -> Tensor:
    """For each row. A best value of 0 would not do, as another similarity may be negative."""
    return ~overlaps.any(1).bool()


_OPTIONS: dict[str, Any] = {"eager_only": True, "corrects": [Correction(_STRAY_BOX, _has_a_stray_box)]}


@replaces(f"{_DETECTION}.rpn", "RegionProposalNetwork.assign_targets_to_anchors", _batches, **_OPTIONS)
def _label_anchors(
    original: Original, self: Any, anchors: list[Tensor], targets: Targets
) -> tuple[list[Tensor], list[Tensor]]:
    labels, matched_boxes = [], []
    for image_anchors, target in zip(anchors, targets, strict=True):
        truth = target["boxes"]
        matches = _match(self.proposal_matcher, self.box_similarity, truth, image_anchors)
        labels.append(matches.float().add_(1).clamp_(max=1))  # 1 if matched, 0 for the background, -1 if ignored
        if truth.numel():
            matched_boxes.append(truth.index_select(0, matches.clamp_(min=0)))
        else:
            matched_boxes.append(image_anchors.new_zeros(image_anchors.shape, dtype=torch.float32))
    return labels, matched_boxes


@replaces(f"{_DETECTION}.roi_heads", "RoIHeads.assign_targets_to_proposals", _batches, **_OPTIONS)
def _label_proposals(
    original: Original, self: Any, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    indices, labels = [], []
    for image_proposals, truth, classes in zip(proposals, gt_boxes, gt_labels, strict=True):
        require(classes.dim() == 1 or not truth.numel(), "for labels that are not a vector")
        matches = _match(self.proposal_matcher, _box_iou(), truth, image_proposals)
        indices.append(matches.clamp(min=0))
        unmatched = matches + 1  # 0 for the background, -1 if ignored
        labels.append(torch.where(matches >= 0, classes[indices[-1]].long(), unmatched) if truth.numel() else unmatched)
    return indices, labels


@replaces(f"{_DETECTION}.retinanet", "RetinaNet.compute_loss", _batches, keeps=["head", "compute_loss"], **_OPTIONS)
def _retinanet_loss(original: Original, self: Any, targets: Targets, head_outputs: Any, anchors: list[Tensor]) -> Any:
    images = zip(targets, anchors, strict=True)
    matches = [_match(self.proposal_matcher, _box_iou(), target["boxes"], boxes) for target, boxes in images]
    return self.head.compute_loss(targets, head_outputs, anchors, matches)


# The matchers themselves are switched only for the correction. SSD, and code that has a matrix of overlaps, call them.


def _matrices(sample: Sample, owner: Any) -> Iterator[Arguments]:
    matcher = owner(0.8) if owner.__name__ == "SSDMatcher" else owner(0.8, 0.5, True)
    call = {"self": matcher, "match_quality_matrix": sample.rand(4, 9).round(decimals=1)}
    yield call | {"matches": sample.randint(4, 9) - 2, "all_matches": sample.randint(4, 9)}


_OF_A_MATRIX = [Correction(_STRAY_BOX, lambda arguments: _overlap_nothing(arguments["match_quality_matrix"]).any())]


@replaces(f"{_DETECTION}._utils", "Matcher.set_low_quality_matches_", _matrices, corrects=_OF_A_MATRIX)
def _claim_the_best_anchors(
    original: Original, self: Any, matches: Tensor, all_matches: Tensor, match_quality_matrix: Tensor
) -> None:
    overlaps = match_quality_matrix
    require(overlaps.dim() == 2 and matches.shape == all_matches.shape == overlaps.shape[1:], "for these shapes")
    float_dtype(overlaps)
    peaks = overlaps.amax(1).masked_fill(_overlap_nothing(overlaps), torch.nan)  # which equals nothing
    matches.copy_(all_matches.where((overlaps == peaks[:, None]).any(0), matches))


@replaces(f"{_DETECTION}._utils", "SSDMatcher.__call__", _matrices, keeps=["__call__"], corrects=_OF_A_MATRIX)
def _claim_one_anchor_each(original: Original, self: Any, match_quality_matrix: Tensor) -> Tensor:
    overlaps = match_quality_matrix
    require(overlaps.dim() == 2, "for overlaps that are not a matrix")
    by_threshold = super(sys.modules[f"{_DETECTION}._utils"].SSDMatcher, self).__call__(overlaps)
    # A box that overlaps nothing claims a spare place past the last anchor.
    claimed = overlaps.argmax(1).masked_fill(_overlap_nothing(overlaps), len(by_threshold))
    numbers = torch.arange(len(overlaps), device=overlaps.device)
    return pad(by_threshold, (0, 1)).index_put_((claimed,), numbers)[:-1]
