"""YOLO's class, box and distribution losses, for upright boxes and for rotated ones.

The losses of the segmentation and pose models start with these. The model's own code still decodes its boxes, so that
they round under autocast as they did, and the same anchors are chosen.
"""

import copy
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import (
    HALVES,
    Arguments,
    Correction,
    Original,
    Sample,
    is_named,
    map_tensors,
    replaces,
    require,
    widened,
)
from mylib.compat.clients.ultralytics._assigner import TIED_SHARE, assign
from mylib.compat.clients.ultralytics._batch import anchor_grid, padded_objects
from mylib.compat.clients.ultralytics._boxes import centred_boxes, corners_of, in_degrees

_MODULE = "ultralytics.utils.loss"
_KEPT = ["bbox_decode", "bbox2dist", "rbox2dist"]
_LEAST_ROTATED_SIDE = 2  # in pixels; thinner objects are not learnt
_SQUARENESS_SCALE = 3  # the angle's loss fades as a Gaussian of this width in the logarithm of the aspect


class _Step(NamedTuple):
    """What one call works on. `cells` and `boxes` are in units of each anchor's stride, and the rest in pixels."""

    logits: Tensor
    distances: Tensor
    boxes: Tensor
    cells: Tensor
    strides: Tensor
    points: Tensor
    sides: Tensor  # the image's (w, h, w, h)
    truth: Tensor
    labels: Tensor
    valid: Tensor

    @property
    def rotated(self) -> bool:
        return self.truth.shape[2] == 5

    def assignment(self, assigner: Any, **extra: Any) -> tuple[Tensor, Tensor]:
        if not self.truth.shape[1]:
            matches = self.labels.new_full(self.logits.shape[:2], -1)
            return matches, self.truth.new_zeros(matches.shape)
        scores, boxes = self.logits.detach().sigmoid(), _scaled(self.boxes.detach(), self.strides).to(self.truth.dtype)
        return assign(assigner, scores, boxes, self.points, self.truth, self.labels, self.valid, **extra)

    def true_boxes(self, matches: Tensor) -> tuple[Tensor, Tensor]:
        """Each anchor's true box and its index. As in the original, the background has the first."""
        index = matches.clamp(min=0)
        if not self.truth.shape[1]:
            return self.truth.new_zeros(self.boxes.shape), index
        return self.truth.gather(1, index[..., None].expand_as(self.boxes)), index


def _scaled(boxes: Tensor, factors: Tensor) -> Tensor:
    return boxes * factors if boxes.shape[2] == 4 else torch.cat([boxes[..., :4] * factors, boxes[..., 4:]], 2)


def _require_plain(criterion: Any, owner: str, box_loss: str) -> None:
    bce, distribution = criterion.bce, getattr(criterion.bbox_loss, "dfl_loss", None)
    is_entropy = type(bce) is torch.nn.BCEWithLogitsLoss and bce.reduction == "none"
    require(is_entropy and bce.weight is None and bce.pos_weight is None, "for another class loss than the plain one")
    require(is_named(type(criterion.bbox_loss), f"{_MODULE}.{box_loss}"), f"for another box loss than {box_loss}")
    require(distribution is None or is_named(type(distribution), f"{_MODULE}.DFLoss"), "for another loss than DFLoss")
    require(getattr(distribution, "reg_max", 1) == criterion.reg_max, "for a DFLoss with another reg_max")
    require(is_named(criterion.preprocess, f"{_MODULE}.{owner}.preprocess"), "for another way to pad the objects")
    require(isinstance(criterion.stride, Tensor), "for strides that are not a tensor")


def _step(criterion: Any, preds: dict[str, Any], batch: dict[str, Any], rotated: bool) -> _Step:
    logits, distances, maps = preds["scores"].mT, preds["boxes"].mT.contiguous(), preds["feats"]
    require(isinstance(maps, list), "for feature maps that are not in a list")
    level_strides = criterion.stride.to(logits.device)
    cells, strides = anchor_grid(maps, level_strides)
    sides = torch.stack([level_strides[0] * count for count in (maps[0].shape[3], maps[0].shape[2])] * 2)
    objects = padded_objects(batch, len(logits), 4 + rotated).to(logits.device)
    truth = _scaled(objects[..., 1:], sides.to(objects.dtype))
    truth = truth if rotated else corners_of(truth)
    valid = truth.sum(2) > 0
    if rotated:
        valid &= truth[..., 2:4].amin(2) >= _LEAST_ROTATED_SIDE
    angles = [preds["angle"].mT.contiguous()] if rotated else []
    boxes = criterion.bbox_decode(cells, distances, *angles)
    return _Step(logits, distances, boxes, cells, strides, cells * strides, sides, truth, objects[..., 0].long(), valid)


def _anchor_losses(criterion: Any, step: _Step, matches: Tensor, weights: Tensor, wanted: Tensor) -> list[Tensor]:
    """Of the boxes, the classes and the distances, each [B, A]. `wanted` has each anchor's true box."""
    boxes, truth = (in_degrees(each) if step.rotated else each for each in (step.boxes, step.truth))
    strides, floor = step.strides[:, 0], getattr(criterion.bbox_loss, "floor", 0.0)
    class_weights = getattr(criterion, "class_weights", None)
    require(class_weights is None or class_weights.shape[-1] == class_weights.numel(), "for weights of another shape")
    of_classes = ops.anchor_class_loss(
        step.logits, step.labels, matches, weights, None if class_weights is None else class_weights.flatten()
    )
    if criterion.reg_max > 1:
        bins = step.distances.unflatten(2, (4, -1))
        of_distances = ops.anchor_distribution_loss(bins, step.points, truth, matches, weights, strides)
    else:
        of_distances = _distance_errors(step, matches, wanted) * weights
    return [ops.anchor_box_loss(boxes, truth, matches, weights, strides, floor), of_classes, of_distances]


def _distance_errors(step: _Step, matches: Tensor, wanted: Tensor) -> Tensor:
    """For a head that gives plain distances: their mean error, in shares of the image's sides."""
    library, in_cells = sys.modules[_MODULE], wanted[..., :4] / step.strides
    if step.rotated:
        distances = library.rbox2dist(in_cells, step.cells, wanted[..., 4:])
    else:
        distances = library.bbox2dist(step.cells, in_cells)
    errors = (step.distances - distances).where(matches[..., None] >= 0, 0)
    return (errors.abs() * (step.strides / step.sides)).mean(2)


def _angle_errors(step: _Step, matches: Tensor, wanted: Tensor) -> Tensor:
    """It is 0 at every quarter turn, and counts most for square boxes, whose overlap says little about the angle."""
    turns = (step.boxes[..., 4] - wanted[..., 4]).where(matches >= 0, 0)
    aspects = (wanted[..., 2:4].clamp(min=_LEAST_ROTATED_SIDE).log().diff() / _SQUARENESS_SCALE).squeeze(2)
    return (2 * turns).sin().square() * (-aspects.square()).exp()


def _terms(criterion: Any, losses: list[Tensor], weights: Tensor) -> tuple[Tensor, Any]:
    """The vector of the terms, and what this release logs of it."""
    gains = [getattr(criterion.hyp, name) for name in ("box", "cls", "dfl", "angle")[: len(losses)]]
    sums = torch.stack([loss.sum() * gain for loss, gain in zip(losses, gains, strict=True)])
    terms = (sums / weights.sum().clamp(min=1)).to(torch.get_default_dtype())
    names = getattr(criterion, "loss_names", None)
    return terms, terms.detach() if names is None else dict(zip(names, terms.detach(), strict=False))


def _widened_after_decoding(original: Original, self: Any, **rest: Any) -> Any:
    criterion = copy.copy(self)
    criterion.bbox_decode = lambda *arguments: widened(self.bbox_decode(*arguments))
    criterion.bbox_loss = lambda *arguments: self.bbox_loss(*map_tensors(widened, arguments))
    return original(self=criterion)


_SIXTEEN_BITS = Correction(
    "it rounds each step of its box losses to 16 bits",
    lambda arguments: arguments["preds"]["boxes"].dtype in HALVES,
    _widened_after_decoding,
)


def _small_batches(sample: Sample, owner: Any) -> Iterator[Arguments]:
    rotated, images, classes, sizes = "OBB" in owner.__name__, 3, 3, [(14, 16), (7, 8)]
    anchors = sum(rows * columns for rows, columns in sizes)
    for bins, objects, final_topk in [(6, 5, None), (1, 5, 1), (6, 0, None)]:
        strides = torch.tensor([8.0, 16], dtype=torch.float32, device=sample.device)
        model = SimpleNamespace(
            parameters=lambda strides=strides: iter([strides]),
            args=SimpleNamespace(box=2.0, cls=0.1, dfl=1.5, angle=3.0),
            model=[SimpleNamespace(stride=strides, nc=classes, reg_max=bins)],
            class_weights=None if final_topk else 0.5 + sample.rand(classes),
        )
        boxes = centred_boxes(sample, objects, 0.6, rotated)
        boxes[:, :2] += 0.3
        boxes[:1, 2], boxes[1:2, 3] = 0.09, 0.01 if rotated else 0.06  # small sides are enlarged, and tiny ones dropped
        yield {
            "self": owner(model, 4, final_topk),
            "preds": {
                "boxes": (1 + 2 * sample.rand(images, 4 * bins, anchors)).requires_grad_(),
                "scores": sample.randn(images, classes, anchors).requires_grad_(),
                "feats": [sample.rand(images, 1, *size) for size in sizes],
                **({"angle": sample.randn(images, 1, anchors).requires_grad_()} if rotated else {}),
            },
            "batch": {
                "batch_idx": 2 * sample.randint(2, objects).sort().values.float(),
                "cls": sample.randint(classes, objects, 1).float(),
                "bboxes": boxes,
                "resized_shape": [(112, 128)],
            },
        }


@replaces(
    _MODULE,
    "v8DetectionLoss.get_assigned_targets_and_loss",
    _small_batches,
    flips=TIED_SHARE,
    eager_only=True,
    keeps=_KEPT,
    corrects=[_SIXTEEN_BITS],
)
def _upright_losses(
    original: Original, self: Any, preds: dict[str, Any], batch: dict[str, Any], **extra: Any
) -> tuple[Any, ...]:
    _require_plain(self, "v8DetectionLoss", "BboxLoss")
    step, steps_extra = _step(self, preds, batch, rotated=False), dict(extra)
    if "anc_strides" in extra:  # the assigner for poses keeps them for its steps
        self.assigner.anc_strides = steps_extra.pop("anc_strides")
    matches, weights = step.assignment(self.assigner, **steps_extra)
    wanted, index = step.true_boxes(matches)
    foreground = matches >= 0
    if not step.truth.shape[1]:  # releases differ in the dtypes of these zeros, and make them at no cost
        scores, nothing = step.logits.contiguous(), step.truth[..., :1]
        foreground, index = self.assigner(scores, wanted, step.points, nothing, step.truth, nothing, **extra)[3:]
    terms = _terms(self, _anchor_losses(self, step, matches, weights, wanted), weights)
    return (foreground, index, wanted, step.cells, step.strides), *terms


@replaces(
    _MODULE,
    "v8OBBLoss.loss",
    _small_batches,
    eager_only=True,
    keeps=_KEPT,
    corrects=[_SIXTEEN_BITS],
)
def _rotated_losses(original: Original, self: Any, preds: dict[str, Any], batch: dict[str, Any]) -> tuple[Tensor, Any]:
    _require_plain(self, "v8OBBLoss", "RotatedBboxLoss")
    step = _step(self, preds, batch, rotated=True)
    matches, weights = step.assignment(self.assigner)
    wanted = step.true_boxes(matches)[0]
    losses = [*_anchor_losses(self, step, matches, weights, wanted), _angle_errors(step, matches, wanted) * weights]
    terms, logged = _terms(self, losses, weights)
    return terms * len(matches), logged
