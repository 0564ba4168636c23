"""The criterion of DETR and of Deformable DETR, for all layers at once."""

import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require
from mylib.compat.clients._set_matching import (
    Objects,
    require_float32_losses,
    require_plain_numbers,
    sent_to,
    separated,
)
from mylib.compat.clients.transformers import _detr_calls as calls
from mylib.compat.clients.transformers._detr_calls import DEFORMABLE, DETR, Outputs, Targets

_PLAIN, _FOCAL = f"{DETR}.ImageLoss", f"{DEFORMABLE}.DeformableDetrImageLoss"
_LOSSES = ["labels", "boxes", "cardinality"]
_probing = threading.Lock()


def _criterion_calls(sample: Sample, owner: type) -> Iterator[Arguments]:
    plain, focal, classes = sys.modules[DETR], importlib.import_module(DEFORMABLE), calls.SAMPLE_CLASSES
    criteria = {
        classes + 1: owner(plain.HungarianMatcher(2.0, 1.5, 2.5), classes, 0.25, _LOSSES),
        classes: focal.DeformableDetrImageLoss(focal.DeformableDetrHungarianMatcher(2.0, 1.5), classes, 0.3, _LOSSES),
    }
    # The original adds up the objects of all processes, and the others are not running this probe.
    with _probing, mock.patch.object(plain, "is_accelerate_available", lambda: False):
        for width, criterion in criteria.items():
            last, earlier = (calls.sample_outputs(sample, classes=width) for _ in range(2))
            outputs, targets = last | {"auxiliary_outputs": [earlier]}, calls.sample_targets(sample)
            yield {"self": criterion.to(sample.device), "outputs": outputs, "targets": targets}


def _processes() -> int:
    """How many share the count of objects, through Hugging Face's accelerate, or 0 if it is not in use."""
    module = sys.modules[DETR]
    in_use = module.is_accelerate_available() and module.PartialState._shared_state != {}
    return module.PartialState().num_processes if in_use else 0


@replaces(
    DETR,
    "ImageLoss.forward",
    _criterion_calls,
    eager_only=True,
    is_safe=lambda arguments: _processes() <= 1,  # a check would run more collective calls in some than in others
    keeps=["is_accelerate_available", "PartialState", "reduce"],
)
def _losses(original: Original, self: Any, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
    is_focal = calls.has_steps_of(self, _FOCAL, "loss_labels")
    counts_sigmoids = calls.has_steps_of(self, _FOCAL, "loss_cardinality")
    steps = ["get_loss", "loss_boxes", *["loss_labels"] * (not is_focal), *["loss_cardinality"] * (not counts_sigmoids)]
    require(calls.has_steps_of(self, _PLAIN, *steps), f"for {type(self).__name__}, which has steps of its own")
    require(list(self.losses) == _LOSSES, f"for the losses {self.losses}")

    layers, objects = [outputs, *outputs.get("auxiliary_outputs", ())], calls.objects_in(targets)
    logits, boxes = calls.stacked(layers, "logits"), calls.stacked(layers, "pred_boxes")
    require_float32_losses(objects.boxes, logits, boxes)
    require(logits.numel() and logits.shape[3] == self.num_classes + (not is_focal), "for logits of another shape")
    matches = calls.matches_by(self.matcher, logits, boxes, objects)
    if is_focal:
        require_plain_numbers(self.focal_alpha)
        require(calls.are_proper(boxes, objects.boxes), calls.IMPROPER)
        options: dict[str, Any] = {"alpha": self.focal_alpha if self.focal_alpha >= 0 else -1.0}
    else:
        options = {"class_loss": "cross_entropy", "background_weight": _background_weight(self, boxes, objects)}
    sums = ops.detr_losses(logits, boxes, objects.boxes, objects.labels, matches, **options)

    # Nothing may decline from here on, or the original would count the objects of all processes a second time.
    divisors = _object_count(objects).to(sums.dtype).repeat(3)
    if not is_focal:
        matched, queries = objects.matched_by(logits.shape[2]), logits.shape[1] * logits.shape[2]
        divisors[:1].fill_(matched + options["background_weight"] * (queries - matched))
    terms, scores = iter(separated(sums / divisors)), logits.detach()
    found = scores.amax(3).sigmoid() > 0.5 if counts_sigmoids else scores.argmax(3) != scores.shape[3] - 1
    losses: dict[str, Tensor] = {}
    for layer, error in enumerate(separated((found.sum(2) - objects.counts).abs().float().mean(1))):
        suffix = f"_{layer - 1}" if layer else ""
        losses |= {f"loss_{name}{suffix}": next(terms) for name in ("ce", "bbox", "giou")}
        losses[f"cardinality_error{suffix}"] = error
    return losses


def _background_weight(criterion: Any, boxes: Tensor, objects: Objects) -> float:
    """Everything that must be read from the device is read at once."""
    weights = criterion.empty_weight
    require(weights.shape == (criterion.num_classes + 1,) and not weights.requires_grad, "for weights of the classes")
    checks = (
        calls.are_proper(boxes, objects.boxes),
        (weights[:-1] == 1).all(),
        (objects.labels < len(weights) - 1).all(),
    )
    are_proper, are_equal, are_objects, weight = torch.cat([torch.stack(checks).to(weights), weights[-1:]]).tolist()
    require(are_proper, calls.IMPROPER)
    require(are_equal, "for weights of the classes")
    require(are_objects, "for objects of the background's class")
    return weight


def _object_count(objects: Objects) -> Tensor:
    count = sent_to(objects.boxes.device, [sum(objects.sizes)], torch.float32)
    if processes := _processes():
        count = sys.modules[DETR].reduce(count) / processes
    return count.clamp(min=1)
