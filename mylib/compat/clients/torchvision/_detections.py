"""From a detector's head outputs to its detections."""

import math
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, is_named, replaces, require, require_floats

_DETECTION = "torchvision.models.detection"
_BOXES = "torchvision.ops.boxes"
# Scores that are computed twice may differ by rounding.
_JUST_UNDER = 1 - 1e-5
# So many anchors for each wanted detection usually leave enough after NMS.
_ANCHORS_PER_DETECTION = 3

Sizes = list[tuple[int, int]]
Detections = list[dict[str, Tensor]]


def _models() -> Iterator[SimpleNamespace]:
    """In the first, the number of candidates binds; in the second, that of detections."""
    coder = sys.modules[f"{_DETECTION}._utils"].BoxCoder((10.0, 10.0, 5.0, 5.0))
    for candidates, most in ((4, 50), (50, 6)):
        limits = {"topk_candidates": candidates, "detections_per_img": most}
        yield SimpleNamespace(box_coder=coder, score_thresh=0.3, nms_thresh=0.4, **limits)


def _ssd_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for model in _models():
        head = {"bbox_regression": sample.randn(2, 30, 4), "cls_logits": sample.randn(2, 30, 4)}
        anchors, sizes = [sample.boxes(30)] * 2, [(15, 18), (20, 14)]
        yield {"self": model, "head_outputs": head, "image_anchors": anchors, "image_shapes": sizes}


@replaces(f"{_DETECTION}.ssd", "SSD.postprocess_detections", _ssd_calls, eager_only=True)
def _ssd_detections(
    original: Original, self: Any, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: Sizes
) -> Detections:
    box_ops, codes, logits = sys.modules[_BOXES], head_outputs["bbox_regression"], head_outputs["cls_logits"]
    require(is_named(box_ops.batched_nms, f"{_BOXES}.batched_nms"), "for an NMS of its own")
    require_floats(codes, logits)
    detections = []
    for image_codes, scores, anchors, size in zip(codes, logits.softmax(-1), image_anchors, image_shapes, strict=True):
        boxes = box_ops.clip_boxes_to_image(self.box_coder.decode_single(image_codes, anchors), size)
        detections.append(_suppress_among_the_best(self, boxes, scores[:, 1:]))
    return detections


def _suppress_among_the_best(model: Any, boxes: Tensor, scores: Tensor) -> dict[str, Tensor]:
    """Only the `topk_candidates` best of a class take part. The others matter only if they outscore a detection."""
    best_of_anchors, most = ops.reduce_max(scores.detach(), 1), model.topk_candidates
    found = _suppress(model, boxes, scores, best_of_anchors)
    if not len(found["scores"]):
        return found
    lowest = found["scores"][-1]
    contenders = scores.index_select(0, (best_of_anchors >= lowest).nonzero()[:, 0])
    if len(contenders) <= most or (contenders >= lowest).sum(0).max() <= most:
        return found
    crowded = ((scores > model.score_thresh).sum(0) > most).nonzero()[:, 0]
    best = scores[:, crowded].topk(most, 0, sorted=False)
    thinned = scores.new_full((len(scores), len(crowded)), -math.inf).scatter(0, best.indices, best.values)
    return _suppress(model, boxes, scores.index_copy(1, crowded, thinned), best_of_anchors)


def _suppress(model: Any, boxes: Tensor, scores: Tensor, best_of_anchors: Tensor) -> dict[str, Tensor]:
    """SSD's threshold lets tens of thousands pass. A higher one gives the same detections if it leaves enough."""
    most, thresholds = min(model.detections_per_img, scores.numel()), [model.score_thresh]
    if (below := len(scores) - _ANCHORS_PER_DETECTION * most) > 0:
        higher = best_of_anchors.kthvalue(below).values.item()
        thresholds = [higher, *thresholds] if higher > model.score_thresh else thresholds
    for threshold in thresholds:
        found = ops.multiclass_nms(boxes[None], scores[None], model.nms_thresh, threshold, most)
        if (count := int(found.counts)) == most:
            break
    return {"boxes": found.boxes[0, :count], "scores": found.scores[0, :count], "labels": found.labels[0, :count] + 1}


def _promising(best_scores: Tensor, threshold: float) -> Tensor:
    """The rows that may hold a detection. The first is always among them, so that nothing is empty."""
    rows = ~(best_scores <= threshold * _JUST_UNDER)
    rows[:1] = True
    return rows.nonzero()[:, 0]


def _retinanet_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for model in _models():
        head = {
            "bbox_regression": [sample.randn(2, count, 4) for count in (20, 8)],
            "cls_logits": [sample.randn(2, count, 4) - 2 for count in (20, 8)],
        }
        anchors, sizes = [[sample.boxes(20), sample.boxes(8)]] * 2, [(15, 18), (20, 14)]
        yield {"self": model, "head_outputs": head, "anchors": anchors, "image_shapes": sizes}


@replaces(f"{_DETECTION}.retinanet", "RetinaNet.postprocess_detections", _retinanet_calls, eager_only=True)
def _retinanet_detections(
    original: Original,
    self: Any,
    head_outputs: dict[str, list[Tensor]],
    anchors: list[list[Tensor]],
    image_shapes: Sizes,
) -> Detections:
    """torchvision's own code, on the few anchors that have a class above the threshold."""
    require_floats(*head_outputs["cls_logits"])
    detections = []
    for image, size in enumerate(image_shapes):
        best = [ops.reduce_max(logits[image].detach(), 1).sigmoid() for logits in head_outputs["cls_logits"]]
        rows = [_promising(scores, self.score_thresh) for scores in best]
        head = {
            name: [level[image, chosen][None] for level, chosen in zip(head_outputs[name], rows, strict=True)]
            for name in ("cls_logits", "bbox_regression")
        }
        chosen_anchors = [level[chosen] for level, chosen in zip(anchors[image], rows, strict=True)]
        detections += original(head_outputs=head, anchors=[chosen_anchors], image_shapes=[size])
    return detections


def _roi_head_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for model in _models():
        head = {
            "class_logits": sample.randn(30, 4) + torch.tensor([2, 0, 0, 0]),
            "box_regression": sample.randn(30, 16),
        }
        yield head | {"self": model, "proposals": [sample.boxes(20), sample.boxes(10)], "image_shapes": [(15, 18)] * 2}


@replaces(f"{_DETECTION}.roi_heads", "RoIHeads.postprocess_detections", _roi_head_calls, eager_only=True)
def _roi_head_detections(
    original: Original,
    self: Any,
    class_logits: Tensor,
    box_regression: Tensor,
    proposals: list[Tensor],
    image_shapes: Sizes,
) -> Any:
    """torchvision's own code, on the few proposals that have a class above the threshold."""
    require_floats(class_logits)
    counts = [len(boxes) for boxes in proposals]
    best = ops.reduce_max(class_logits.detach().softmax(-1)[:, 1:], 1)
    rows = [_promising(scores, self.score_thresh) for scores in best.split(counts)]

    def chosen(parts: Any) -> list[Tensor]:
        return [part[image_rows] for part, image_rows in zip(parts, rows, strict=True)]

    logits, codes = (torch.cat(chosen(tensor.split(counts))) for tensor in (class_logits, box_regression))
    return original(class_logits=logits, box_regression=codes, proposals=chosen(proposals))
