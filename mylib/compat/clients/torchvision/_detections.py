"""From a detector's head outputs to its detections."""

import math
import sys
from collections.abc import Iterator
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import (
    HALVES,
    Arguments,
    Correction,
    Original,
    Sample,
    float_dtype,
    map_tensors,
    replaces,
    require,
    tensors_in,
    widened,
    widened_on_cuda,
)
from mylib.compat.clients._reads import indices_of_each
from mylib.compat.clients.torchvision._ties import run_with_stable

_DETECTION = "torchvision.models.detection"
_BOXES = "torchvision.ops.boxes"
# So many anchors for each wanted detection usually leave enough after NMS.
_ANCHORS_PER_DETECTION = 3
_TIES = "equal scores come in no fixed order"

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


def _rounded_as_ssd_does(found: Detections, head_outputs: dict[str, Tensor]) -> Detections:
    sources = {"boxes": head_outputs["bbox_regression"], "scores": head_outputs["cls_logits"]}
    dtypes = {name: widened_on_cuda(source.dtype, source) for name, source in sources.items()}
    return [image | {name: image[name].to(dtype) for name, dtype in dtypes.items()} for image in found]


def _ssd_in_a_fixed_order(original: Original, head_outputs: dict[str, Tensor], **rest: Any) -> Detections:
    wide = map_tensors(widened, head_outputs)
    found = run_with_stable(lambda: original(head_outputs=wide), Tensor.sort, Tensor.topk)
    return _rounded_as_ssd_does(found, head_outputs)


@replaces(
    f"{_DETECTION}.ssd",
    "SSD.postprocess_detections",
    _ssd_calls,
    eager_only=True,
    keeps=["box_coder", "decode_single", "clip_boxes_to_image"],
    corrects=[Correction(_TIES, lambda arguments: True, _ssd_in_a_fixed_order)],
)
def _ssd_detections(
    original: Original, self: Any, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: Sizes
) -> Detections:
    codes, logits = head_outputs["bbox_regression"], head_outputs["cls_logits"]
    float_dtype(codes, logits)
    require(codes.dim() == logits.dim() == 3 and codes.shape == (*logits.shape[:2], 4), "for heads of other shapes")
    require(len(codes) == len(image_anchors) == len(image_shapes), "for lists that do not fit the batch")
    limits = self.topk_candidates, self.detections_per_img
    limited = all(isinstance(most, Integral) for most in limits) and min(limits) > 0
    require(limited and logits[..., 1:].numel(), "without positive limits, or with nothing to find")
    clip = sys.modules[_BOXES].clip_boxes_to_image
    images = zip(widened(codes), image_anchors, image_shapes, strict=True)
    boxes = torch.stack([clip(self.box_coder.decode_single(code, anchors), size) for code, anchors, size in images])
    found, counts = _suppress_among_the_best(self, boxes, widened(logits).softmax(-1)[..., 1:])
    rows = zip(found.boxes, found.scores, found.labels + 1, counts, strict=True)
    detections = [{"boxes": box[:n], "scores": score[:n], "labels": label[:n]} for box, score, label, n in rows]
    return _rounded_as_ssd_does(detections, head_outputs)


def _suppress_among_the_best(model: Any, boxes: Tensor, scores: Tensor) -> tuple[Any, list[int]]:
    """Only the `topk_candidates` best of a class take part. The others matter only if they outscore a detection.

    There are three tries, each slower than the one before. Each reads once, for the whole batch.
    """
    (_, anchors, classes), most_of_a_class = scores.shape, model.topk_candidates
    most = min(model.detections_per_img, anchors * classes)

    def suppress(boxes: Tensor, scores: Tensor) -> Any:
        return ops.multiclass_nms(boxes, scores, model.nms_thresh, model.score_thresh, most)

    def counts_if_exact(found: Any, scores: Tensor, complete: Tensor | bool) -> list[int] | None:
        lowest = found.scores.detach().gather(1, (found.counts[:, None] - 1).clamp(min=0))
        crowded = (scores >= lowest[..., None]).sum(1, dtype=torch.int32).amax(1) > most_of_a_class
        counts = found.counts.where(~(crowded & (found.counts > 0)) & complete, -1).tolist()
        return counts if min(counts) >= 0 else None

    # SSD's threshold lets tens of thousands pass. A higher one gives the same detections if it leaves enough.
    if anchors > (wanted := _ANCHORS_PER_DETECTION * most):
        best, rows = ops.reduce_max(scores.detach(), 2).nan_to_num_(-math.inf).topk(wanted + 1, sorted=False)
        higher, rows = best.amin(1), rows.sort().values
        images = torch.arange(len(rows), device=rows.device)[:, None]
        few = scores[images, rows]
        few = few.where(few > higher[:, None, None], -math.inf)
        found = suppress(boxes[images, rows], few)
        if counts := counts_if_exact(found, few, (found.counts == most) | (higher <= model.score_thresh)):
            return found, counts
    found = suppress(boxes, scores)
    if counts := counts_if_exact(found, scores, True):
        return found, counts
    found = suppress(boxes, scores.where(_among_the_best(scores.detach(), most_of_a_class), -math.inf))
    return found, found.counts.tolist()


def _among_the_best(scores: Tensor, count: int) -> Tensor:
    """Along the anchors. Of equal scores the first count, and a NaN never does."""
    scores = scores.nan_to_num(-math.inf).mT.contiguous()
    last = scores.topk(count, sorted=False).values.amin(2, keepdim=True)
    better, equal = scores > last, scores == last
    return (better | (equal & (equal.cumsum(2) <= count - better.sum(2, keepdim=True)))).mT


def _promising(best_scores: list[Tensor], threshold: float) -> list[Tensor]:
    """The rows of each that may hold a detection. The first is always among them, so that nothing is empty."""
    masks = []
    for scores in best_scores:
        rounding = max(1e-5, 2 * torch.finfo(scores.dtype).eps)  # the original computes these scores again
        masks.append(~(scores <= threshold - rounding * abs(threshold)))
        masks[-1][:1] = True
    return indices_of_each(masks)


def _has_16_bit_boxes(arguments: Arguments) -> bool:
    codes = arguments["box_regression"] if "proposals" in arguments else arguments["head_outputs"]["bbox_regression"]
    return any(widened_on_cuda(part.dtype, part) in HALVES for part in tensors_in(codes))


# For those that run torchvision's own code on fewer rows. They differ from it only by the `batched_nms` in that code.
_ON_FEWER_ROWS: dict[str, Any] = {
    "eager_only": True,
    "keeps_halves": True,
    "keeps": ["box_coder", "decode", "decode_single", "clip_boxes_to_image", "remove_small_boxes", "batched_nms"],
    "corrects": [
        Correction(_TIES, lambda arguments: True, lambda original, **rest: run_with_stable(original, Tensor.sort)),
        Correction("the offsets that keep classes apart round 16-bit boxes together", _has_16_bit_boxes),
    ],
}


def _retinanet_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for model in _models():
        head = {
            "bbox_regression": [sample.randn(2, count, 4) for count in (20, 8)],
            "cls_logits": [sample.randn(2, count, 4) - 2 for count in (20, 8)],
        }
        anchors, sizes = [[sample.boxes(20), sample.boxes(8)]] * 2, [(15, 18), (20, 14)]
        yield {"self": model, "head_outputs": head, "anchors": anchors, "image_shapes": sizes}


@replaces(f"{_DETECTION}.retinanet", "RetinaNet.postprocess_detections", _retinanet_calls, **_ON_FEWER_ROWS)
def _retinanet_detections(
    original: Original,
    self: Any,
    head_outputs: dict[str, list[Tensor]],
    anchors: list[list[Tensor]],
    image_shapes: Sizes,
) -> Detections:
    """torchvision's own code, on the few anchors that have a class above the threshold."""
    levels, codes = head_outputs["cls_logits"], head_outputs["bbox_regression"]
    float_dtype(*levels)
    sizes = [(len(image_shapes), len(level)) for level in anchors[0]]
    alike = [level.shape[:-1] for level in levels] == [level.shape[:-1] for level in codes] == sizes
    require(alike, "for heads that do not fit the anchors")
    best = [ops.reduce_max(logits.detach(), 2).sigmoid() for logits in levels]
    promising = _promising([scores for image in zip(*best, strict=True) for scores in image], self.score_thresh)
    detections = []
    for image, size in enumerate(image_shapes):
        rows = promising[image * len(levels) : (image + 1) * len(levels)]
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


@replaces(f"{_DETECTION}.roi_heads", "RoIHeads.postprocess_detections", _roi_head_calls, **_ON_FEWER_ROWS)
def _roi_head_detections(
    original: Original,
    self: Any,
    class_logits: Tensor,
    box_regression: Tensor,
    proposals: list[Tensor],
    image_shapes: Sizes,
) -> Any:
    """torchvision's own code, on the few proposals that have a class above the threshold."""
    float_dtype(class_logits)
    counts = [len(boxes) for boxes in proposals]
    alike = class_logits.dim() == 2 and len(class_logits) == len(box_regression) == sum(counts)
    require(alike and class_logits.shape[1] > 1, "for heads that do not fit the proposals, or have no class")
    best = ops.reduce_max(class_logits.detach().softmax(-1)[:, 1:], 1)
    rows = _promising(list(best.split(counts)), self.score_thresh)

    def chosen(parts: Any) -> list[Tensor]:
        return [part[image_rows] for part, image_rows in zip(parts, rows, strict=True)]

    logits, codes = (torch.cat(chosen(tensor.split(counts))) for tensor in (class_logits, box_regression))
    return original(class_logits=logits, box_regression=codes, proposals=chosen(proposals))
