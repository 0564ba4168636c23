"""YOLO's losses and the dynamic-k assigners, against the code of the libraries that train with them."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

import mylib
from benchmarks.case import Benchmark, Case, Target, difference, with_grads
from scenes.boxes import anchor_points, training_batch
from scenes.ultralytics import import_ultralytics

_OBJECTS, _SIDE, _CLASSES, _BINS = [3, 12, 7, 40, 1, 22, 30, 9], 640, 80, 16


def _assigned(scale: int) -> SimpleNamespace:
    """A batch after its assignment, with the dense targets that ultralytics has by then."""
    scores, boxes, points, truth, labels, valid = training_batch(_OBJECTS * scale, _SIDE, _CLASSES)
    matches, weights = mylib.ops.task_aligned_assign(scores, boxes, points, truth, labels, valid, 10, 0.5)
    index, strides = matches.clamp(min=0), anchor_points(_SIDE)[1]
    return SimpleNamespace(
        boxes=boxes,
        points=points,
        strides=strides,
        truth=truth,
        labels=labels,
        matches=matches,
        weights=weights,
        wanted=truth.gather(1, index[..., None].expand_as(boxes)),
        classes=labels.gather(1, index)[..., None],
    )


def _case(ours: Any, theirs: Any, *leaves: Tensor) -> Case:
    """Both get the same upstream gradient."""
    step = with_grads(lambda loss: loss(), *leaves)
    return Case(lambda ops: step(lambda: ours(ops).sum()), reference=lambda: step(theirs))


def class_loss(scale: int = 1) -> Case:
    b = _assigned(scale)
    logits = torch.randn(len(b.truth), _CLASSES, len(b.points)) - 6

    def dense() -> Tensor:
        rows = logits.mT.contiguous()
        targets = torch.zeros_like(rows).scatter_(2, b.classes, b.weights[..., None])
        return binary_cross_entropy_with_logits(rows, targets, reduction="sum")

    return _case(lambda ops: ops.anchor_class_loss(logits.mT, b.labels, b.matches, b.weights), dense, logits)


def box_losses(kind: str, scale: int = 1) -> Case:
    b, library = _assigned(scale), import_ultralytics("utils.loss")
    bins, units = torch.randn(*b.matches.shape, 4, _BINS), b.strides[:, None]

    def listed() -> Tensor:
        at = (b.matches >= 0).nonzero(as_tuple=True)
        if kind == "box":
            return (
                (1 - library.bbox_iou(b.boxes[at], b.wanted[at], xywh=False, CIoU=True))[:, 0] * b.weights[at]
            ).sum()
        distances = library.bbox2dist(b.points / units, b.wanted / units, _BINS - 1)[at]
        return (library.DFLoss(_BINS)(bins[at].view(-1, _BINS), distances)[:, 0] * b.weights[at]).sum()

    if kind == "box":
        return _case(lambda ops: ops.anchor_box_loss(b.boxes, b.truth, b.matches, b.weights), listed, b.boxes)
    rest = b.points, b.truth, b.matches, b.weights, b.strides
    return _case(lambda ops: ops.anchor_distribution_loss(bins, *rest), listed, bins)


def mask_loss(scale: int = 1) -> Case:
    b, side = _assigned(scale), _SIDE // 4
    prototypes, coefficients = torch.randn(len(b.truth), 32, side, side), 0.2 * torch.randn(*b.matches.shape, 32)
    maps = torch.randint(8, (len(b.truth), side, side)).float()
    numbers = torch.arange(1, b.truth.shape[1] + 1).expand_as(b.labels)
    criterion = object.__new__(import_ultralytics("utils.loss").v8SegmentationLoss)
    criterion.overlap, positive = True, b.matches >= 0
    theirs = positive, maps, b.matches.clamp(min=0), b.wanted, None, prototypes, coefficients, torch.full((2,), _SIDE)
    return _case(
        lambda ops: ops.anchor_mask_loss(prototypes, coefficients, b.truth / 4, b.matches, maps, numbers, True),
        lambda: criterion.calculate_segmentation_loss(*theirs) * positive.sum(),
        prototypes,
        coefficients,
    )


def dynamic_k(rule: str, scale: int = 1) -> Case:
    mylib.compat.provide("mmcv")
    from mmdet.models import task_modules

    objects, strides = _OBJECTS[:4] * scale, anchor_points(_SIDE)[1]
    scores, boxes, points, truth, labels, valid = training_batch(objects, _SIDE, _CLASSES)
    scores = 0.1 * scores if rule == "simota" else 4 * scores - 7
    assigner = task_modules.SimOTAAssigner() if rule == "simota" else task_modules.DynamicSoftLabelAssigner(2.5, 10)
    priors = torch.cat([points, strides[:, None].expand(-1, 2)], 1)

    def image_by_image() -> Tensor:
        results = [
            assigner.assign(
                SimpleNamespace(scores=scores[image], bboxes=boxes[image], priors=priors),
                SimpleNamespace(bboxes=truth[image, :count], labels=labels[image, :count]),
            )
            for image, count in enumerate(objects)
        ]
        return torch.stack([result.gt_inds for result in results])

    return Case(
        lambda ops: ops.dynamic_k_assign(scores, boxes, points, strides, truth, labels, valid, rule)[0],
        reference=image_by_image,
        check=lambda matches, numbers: difference(matches + 1, numbers),
    )


BENCHMARKS = [
    Benchmark("anchor_class_loss/train", class_loss, Target(3), against="dense targets", memory=True),
    Benchmark("anchor_box_loss/train", partial(box_losses, "box"), Target(2), against="ultralytics"),
    Benchmark("anchor_distribution_loss/train", partial(box_losses, "bins"), Target(1), against="ultralytics"),
    Benchmark("anchor_mask_loss/train", mask_loss, Target(5), against="ultralytics", memory=True),
    *(
        Benchmark(f"dynamic_k_assign/{rule}", partial(dynamic_k, rule), Target(10), against="mmdet", memory=True)
        for rule in ("simota", "rtmdet")
    ),
]
