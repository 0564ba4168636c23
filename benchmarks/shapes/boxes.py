"""Random calls of the operators on boxes. Where torchvision has none, the reference is OpenCV or the definition."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torchvision
from torch import Tensor
from torchvision.models.detection._utils import Matcher

from benchmarks.cases.merging import fusion_by_ensemble_boxes, groups_by_matrix
from benchmarks.cases.nms_variants import nms_rotated_by_opencv, soft_nms_by_opencv
from benchmarks.shapes.dice import Dice, Draws, Trial, afford, describe
from mylib import ops
from mylib.ops._definition import definition_of
from scenes.boxes import detections, training_batch


def scene(dice: Dice, most: int) -> tuple[Tensor, Tensor, str]:
    count, canvas, side = dice.size(most), dice.size(20_000, 50), dice.size(400, 2)
    objects, dtype = dice.size(count), dice.choice([torch.float32, torch.float32, torch.float64])
    boxes, scores, _ = detections(count, objects, canvas, (side / dice.size(30), side))
    return (
        boxes.to(dtype),
        scores.to(dtype),
        f"{describe(boxes.to(dtype))} on {objects} objects up to {side} in {canvas}",
    )


def on_both(name: str, text: str, *arguments: Any) -> Trial:
    return Trial(text, partial(getattr(ops, name), *arguments), partial(getattr(torchvision.ops, name), *arguments))


def nms(dice: Dice) -> Trial:
    boxes, scores, text = scene(dice, 3000)
    threshold = dice.choice([0, 0.1, 0.5, 0.7, 0.95])
    return on_both("nms", f"{text}, IoU {threshold}", boxes, scores, threshold)


def batched_nms(dice: Dice) -> Trial:
    boxes, scores, text = scene(dice, 3000)
    classes = dice.size(200)
    return on_both(
        "batched_nms", f"{text}, {classes} classes", boxes, scores, torch.randint(classes, scores.shape), 0.5
    )


def multiclass_nms(dice: Dice) -> Trial:
    boxes, _, text = scene(dice, 20_000)
    images, classes, most, share = dice.size(8), dice.size(200), dice.size(1000), 1 / dice.size(10_000)
    pairs = images * len(boxes) * classes
    afford(pairs, 1000 * pairs * share)
    boxes, scores = boxes.expand(images, -1, -1), torch.rand(images, len(boxes), classes, dtype=boxes.dtype)

    def by_torchvision() -> Sequence[Tensor]:
        found = [torch.nonzero(scores[image] > 1 - share, as_tuple=True) for image in range(images)]
        return [
            torchvision.ops.batched_nms(boxes[i, row], scores[i, row, label], label, 0.5)[:most]
            for i, (row, label) in enumerate(found)
        ]

    text = f"{images} times {text}, {classes} classes, {share:.2%} pass, {most} kept"
    return Trial(text, partial(ops.multiclass_nms, boxes, scores, 0.5, 1 - share, most), by_torchvision)


def nms_groups(dice: Dice) -> Trial:
    (boxes, scores, text), threshold = scene(dice, 3000), dice.choice([0.1, 0.5, 0.7])
    arguments = boxes, scores, threshold
    return Trial(f"{text}, IoU {threshold}", partial(ops.nms_groups, *arguments), partial(groups_by_matrix, *arguments))


def fuse_boxes(dice: Dice) -> Trial:
    (boxes, scores, text), classes = scene(dice, 1000), dice.size(80)
    boxes, idxs = (boxes - boxes.min()) / (1 + boxes.max() - boxes.min()), torch.randint(classes, scores.shape)
    ours = partial(ops.fuse_boxes, boxes, scores, 0.55, idxs, 2)
    return Trial(f"{text}, {classes} classes", ours, fusion_by_ensemble_boxes(boxes, scores, idxs, 2))


def soft_nms(dice: Dice) -> Trial:
    (boxes, scores, text), method = scene(dice, 1500), dice.choice(["linear", "gaussian"])
    boxes = boxes.round()
    ours = partial(ops.soft_nms, boxes, scores, method=method)
    return Trial(f"{text}, {method}", ours, soft_nms_by_opencv(boxes, scores, method))


def nms_rotated(dice: Dice) -> Trial:
    (boxes, scores, text), threshold = scene(dice, 500), dice.choice([0.1, 0.5, 0.7])
    arguments = turned(boxes), scores, threshold
    return Trial(f"{text}, IoU {threshold}", partial(ops.nms_rotated, *arguments), nms_rotated_by_opencv(*arguments))


def box_iou_rotated(dice: Dice) -> Trial:
    (first, _, text), (second, _, other) = scene(dice, 3000), scene(dice, 3000)
    afford(100 * len(first) * len(second))
    pair = turned(first.float()), turned(second.float())
    reference = partial(torchvision.ops.box_iou, *pair, fmt="cxcywhr")
    return Trial(f"{text}; {other}", partial(ops.box_iou_rotated, *pair), reference)


def turned(boxes: Tensor) -> Tensor:
    return torch.cat([torchvision.ops.box_convert(boxes, "xyxy", "cxcywh"), 180 * torch.rand_like(boxes[:, :1])], 1)


def reference_of(name: str) -> Callable[..., Tensor]:
    return getattr(torchvision.ops, name, None) or definition_of(name)


def pairs(name: str, dice: Dice) -> Trial:
    is_loss = name.endswith("_loss")
    (first, _, text), (second, _, other) = scene(dice, 30_000), scene(dice, 30_000)
    second = first + torch.rand_like(first) / 4 if is_loss else second.to(first.dtype)
    afford(10 * len(first) * (10 if is_loss else len(second)))
    if name in ROTATED:
        first, second = turned(first), turned(second)
    return dice.trial(text if is_loss else f"{text}; {other}", getattr(ops, name), reference_of(name), first, second)


def sigmoid_focal_loss(dice: Dice) -> Trial:
    shape, mean, gamma = (dice.size(100_000), dice.size(1200)), dice.choice([-5, 0]), dice.choice([2, 2, 0, 1.5, 3.3])
    afford(4 * math.prod(shape))
    logits = (mean + 1.5 * torch.randn(shape)).to(dice.dtype())
    targets, reduction = (torch.rand(shape) < 1 / dice.size(10_000)).to(logits.dtype), dice.choice(["none", "sum"])
    options = {"targets": targets, "gamma": gamma, "reduction": reduction}
    calls = [partial(library.sigmoid_focal_loss, **options) for library in (ops, torchvision.ops)]
    return dice.trial(f"mean {mean}, gamma {gamma}, {reduction}", calls[0], calls[1], logits)


def by_definition(name: str, text: str, *arguments: Any) -> Trial:
    return Trial(text, partial(getattr(ops, name), *arguments), partial(definition_of(name), *arguments))


def fast_nms(dice: Dice) -> Trial:
    (boxes, scores, text), metric = scene(dice, 800), dice.choice(["iou", "probiou"])
    shapes, threshold = turned(boxes) if metric == "probiou" else boxes, dice.choice([0.1, 0.5, 0.7])
    return by_definition("fast_nms", f"{text}, {metric} {threshold}", shapes, scores, threshold, None, None, metric)


def match_boxes(dice: Dice) -> Trial:
    (truth, _, text), (anchors, _, other) = scene(dice, 500), scene(dice, 200_000)
    afford(4 * len(truth) * len(anchors))
    anchors, matcher = anchors.to(truth.dtype), Matcher(0.5, 0.4, dice.random() < 0.5)
    ours = partial(ops.match_boxes, truth, anchors, 0.5, 0.4, matcher.allow_low_quality_matches)
    return Trial(f"{text}; {other}", ours, lambda: matcher(torchvision.ops.box_iou(truth, anchors)))


def task_aligned_assign(dice: Dice) -> Trial:
    objects, side, classes = [dice.size(200) for _ in range(dice.size(8))], 32 * dice.size(32), dice.size(200)
    afford(len(objects) * side**2 / 48 * max(20 * max(objects), classes))
    batch = training_batch(objects, side, classes, rotated=dice.random() < 0.3)
    return by_definition("task_aligned_assign", f"{objects} objects in {side}, {describe(batch[1])}", *batch)


ROTATED = ("box_probiou", "box_iou_rotated_loss")
PENALISED = ("generalized_box_iou", "distance_box_iou", "complete_box_iou")
DRAWS: Draws = {
    **{draw.__name__: draw for draw in (nms, batched_nms, multiclass_nms, fast_nms, soft_nms, nms_rotated)},
    **{draw.__name__: draw for draw in (nms_groups, fuse_boxes)},
    **{
        name: partial(pairs, name)
        for name in ("box_iou", *PENALISED, *(f"{name}_loss" for name in PENALISED), *ROTATED)
    },
    **{draw.__name__: draw for draw in (sigmoid_focal_loss, match_boxes, task_aligned_assign)},
}
if hasattr(torch.ops.torchvision, "box_iou_rotated"):  # 0.26 has none
    DRAWS["box_iou_rotated"] = box_iou_rotated
