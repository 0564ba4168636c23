"""Instance and panoptic maps from queries, in Mask2Former and its relatives.

The library enlarges every query's mask before it looks at the scores. Here the scores come first.
"""

import functools
import sys
from collections.abc import Collection, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, float_dtype, replaces, require, require_numbers, widened
from mylib.compat.clients._thresholds import just_below
from mylib.compat.clients.transformers._processors import FLIPS, PROBED_SIZES, bare, processors, query_outputs

_OPTIONS: dict[str, Any] = {"flips": FLIPS, "eager_only": True}
_INSTANCES, _PANOPTIC = "*.post_process_instance_segmentation", "*.post_process_panoptic_segmentation"
_MASK2FORMER_SIZE = (384, 384)  # at which it scores masks, whatever the image's size
_JUST_UNDER = 1 - 1e-4  # a mask's mean probability is at most 1, and a score is computed twice, both to rounding

Segments = list[dict[str, Any]]


def _query_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    call = {"self": bare(owner), "outputs": query_outputs(sample), "target_sizes": PROBED_SIZES}
    yield call | {"threshold": 0.6, "overlap_mask_area_threshold": 0.3, "label_ids_to_fuse": {1}}


def _instance_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    for options in ({}, {"return_binary_maps": True}, {"return_coco_annotation": True}, {"target_sizes": None}):
        yield from (call | options for call in _query_calls(sample, owner))


def _drop_unlikely_queries(original: Original, outputs: Any, threshold: float, **rest: Any) -> Any:
    """The library's own code, on the queries that have a class near or above the threshold in some image."""
    classes, masks = outputs.class_queries_logits, outputs.masks_queries_logits
    float_dtype(classes, masks)
    classes = widened(classes)
    likely = ~(classes.softmax(-1)[..., :-1] < threshold * _JUST_UNDER).all(2).all(0)
    likely[:1] = True  # so that nothing is empty
    require(masks.dim() > 3 and classes.shape[:2] == masks.shape[:2], "for masks that do not fit the classes")
    (rows,) = likely.nonzero(as_tuple=True)
    fewer = SimpleNamespace(class_queries_logits=classes[:, rows], masks_queries_logits=widened(masks[:, rows]))
    with torch.autocast(masks.device.type, enabled=False):
        return original(outputs=fewer)


for _family in ("mask2former", "maskformer", "oneformer", "eomt", "videomt"):
    replaces(processors(_family), _PANOPTIC, _query_calls, keeps=["compute_segments"], **_OPTIONS)(
        _drop_unlikely_queries
    )
for _family in ("eomt", "videomt"):
    replaces(processors(_family), _INSTANCES, _query_calls, keeps=["compute_segments"], **_OPTIONS)(
        _drop_unlikely_queries
    )


def _instances(
    original: Original,
    self: Any,
    outputs: Any,
    threshold: float,
    mask_threshold: float,
    overlap_mask_area_threshold: float,
    target_sizes: Sequence[Sequence[int]] | None,
    return_coco_annotation: bool,
    return_binary_maps: bool,
    scoring_size: Sequence[int] | None = None,
) -> list[dict[str, Any]]:
    classes, masks = outputs.class_queries_logits, outputs.masks_queries_logits
    require(masks.device.type == "cpu", "for tensors that are not on the CPU")
    require(not (return_coco_annotation and return_binary_maps), "for two kinds of result at once")
    float_dtype(classes, masks)
    require(masks.dim() == 4 and classes.shape[:-1] == masks.shape[:2], "for masks that do not fit the classes")
    classes, masks = widened(classes), widened(masks)
    results = []
    for image, (image_classes, logits) in enumerate(zip(classes.detach(), masks.detach(), strict=True)):
        binary, labels, scores = _scored_masks(image_classes, logits, threshold, scoring_size)
        size = binary.shape[1:] if target_sizes is None else target_sizes[image]
        rows, columns = (_nearest(before, after) for before, after in zip(binary.shape[1:], size, strict=True))
        seen = _holds(rows, binary.shape[1])[:, None] & _holds(columns, binary.shape[2])
        kept = [i for i, score in enumerate(scores) if score >= threshold and (binary[i] & seen).count_nonzero()]
        if return_binary_maps and kept:
            small = binary[kept].float()
        else:
            # Painting and resizing to the nearest pixel commute, so one map is resized, and not every mask.
            small = torch.full(binary.shape[1:], -1.0)
            for segment, index in enumerate(kept):
                small.masked_fill_(binary[index], segment)
        segmentation = small.index_select(-1, columns).index_select(-2, rows)
        if return_coco_annotation:
            segmentation = _home_of(self).convert_segmentation_to_rle(segmentation)
        segments = [_segment(number, labels[index], False, scores[index]) for number, index in enumerate(kept)]
        results.append({"segmentation": segmentation, "segments_info": segments})
    return results


replaces(processors("maskformer"), _INSTANCES, _instance_calls, **_OPTIONS)(_instances)
replaces(processors("mask2former"), _INSTANCES, _instance_calls, **_OPTIONS)(
    functools.partial(_instances, scoring_size=_MASK2FORMER_SIZE)
)


def _scored_masks(
    classes: Tensor, logits: Tensor, threshold: float, size: Sequence[int] | None
) -> tuple[Tensor, list[int], list[float]]:
    """Of the best pairs of query and class, those that may reach the threshold: their masks, labels and scores."""
    probabilities = classes.softmax(-1)[:, :-1]
    confidence, pairs = probabilities.flatten().topk(len(classes), sorted=False)
    likely = confidence >= threshold * _JUST_UNDER
    confidence, pairs = confidence[likely], pairs[likely]
    logits = logits[pairs // probabilities.shape[1]]
    if size is not None:
        logits = ops.resize_masks(logits, size, None)
    binary = logits > 0
    inside = binary.flatten(1).float()
    mean_probability = logits.flatten(1).sigmoid_().mul_(inside).sum(1) / (inside.sum(1) + 1e-6)
    return binary, (pairs % probabilities.shape[1]).tolist(), (confidence * mean_probability).tolist()


def _nearest(before: int, after: int) -> Tensor:
    """The pixel that each one comes from, along one axis."""
    return interpolate(torch.arange(before, dtype=torch.float32)[None, None], [after])[0, 0].long()


def _holds(indices: Tensor, length: int) -> Tensor:
    return torch.bincount(indices, minlength=length) > 0


def _home_of(processor: Any) -> Any:
    """The library's module that defines the processor, or its base class."""
    names = (kind.__module__ for kind in type(processor).__mro__)
    home = sys.modules[next(name for name in names if name.startswith("transformers.models."))]
    require(hasattr(home, "convert_segmentation_to_rle"), "for run lengths in this version")
    return home


def _segment(number: int, label: int, fused: bool, score: float) -> dict[str, Any]:
    return {"id": number, "label_id": label, "was_fused": fused, "score": round(score, 6)}


def _probability_calls(sample: Sample, owner: Any) -> Iterator[Arguments]:
    for masks, size in zip(query_outputs(sample).masks_queries_logits, PROBED_SIZES, strict=True):
        call = {"mask_probs": masks.sigmoid(), "pred_scores": 0.6 + 0.4 * sample.rand(6), "target_size": size}
        call |= {"pred_labels": torch.tensor([1, 0, 1, 2, 1, 0]), "label_ids_to_fuse": {1}}
        yield call | {"mask_threshold": 0.4, "overlap_mask_area_threshold": 0.7}


def _compute_segments(
    original: Original,
    mask_probs: Tensor,
    pred_scores: Tensor,
    pred_labels: Tensor,
    mask_threshold: float,
    overlap_mask_area_threshold: float,
    label_ids_to_fuse: Collection[int],
    target_size: Sequence[int] | None,
    antialiased: bool = False,
) -> tuple[Tensor, Segments]:
    """Each pixel goes to its best query. A query becomes a segment if it wins enough of its own mask."""
    require(target_size is not None, "without a target size")
    float_dtype(mask_probs, pred_scores)
    paired = mask_probs.dim() == 3 and pred_scores.shape == pred_labels.shape == mask_probs.shape[:1]
    require(paired, "for scores or labels that do not fit the masks")
    require_numbers(mask_threshold)
    size = list(target_size or ())
    shrinks = size[0] < mask_probs.shape[1] or size[1] < mask_probs.shape[2]
    require(not (antialiased and shrinks), "for a reduction, which it antialiases")
    weighted = widened(mask_probs.detach()) * widened(pred_scores.detach())[:, None, None]
    winners = ops.resize_argmax(weighted, size)
    won = torch.bincount(winners.flatten(), minlength=len(weighted))
    at_least = just_below(mask_threshold, weighted.dtype)
    own = torch.stack([ops.resize_masks(query[None], size, at_least).count_nonzero() for query in weighted])
    shares = torch.where((won > 0) & (own > 0), won / own, torch.nan).tolist()

    numbers, segments, number = [0] * len(weighted), [], 0
    fused: dict[int, int] = {}
    for query, (label, score) in enumerate(zip(pred_labels.tolist(), pred_scores.tolist(), strict=True)):
        fuses = label in label_ids_to_fuse
        if shares[query] > overlap_mask_area_threshold:
            # As in the library, counting goes on from a fused segment's number.
            numbers[query] = number = fused.get(label, number + 1)
            segments.append(_segment(number, label, fuses, score))
            if fuses:
                fused[label] = number
    table = torch.tensor(numbers, dtype=torch.int32, device=winners.device)
    return table.index_select(0, winners.flatten()).view(winners.shape), segments


for _family in ("mask2former", "maskformer", "detr", "conditional_detr"):
    replaces(processors(_family), "compute_segments", _probability_calls, **_OPTIONS)(_compute_segments)
replaces(processors("oneformer"), "compute_segments", _probability_calls, **_OPTIONS)(
    functools.partial(_compute_segments, antialiased=True)
)
