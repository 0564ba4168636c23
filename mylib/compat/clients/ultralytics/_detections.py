"""From a head's output to detections. There is no time limit, so no image is dropped."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mylib import ops
from mylib.compat.clients import Arguments, Original, Sample, replaces, require
from mylib.compat.clients._reads import indices_of_each
from mylib.compat.clients.ultralytics._boxes import centred_boxes, corners_of
from mylib.compat.clients.ultralytics._nms import LEAST_PROBIOU, best_first, by_probiou

_END_TO_END_COLUMNS = 6


def _heads(sample: Sample, owner: Any) -> Iterator[Arguments]:
    def head(extra: int) -> Tensor:
        rows = torch.cat([centred_boxes(sample, 90), sample.rand(90, 3), 3 * sample.rand(90, extra)], 1)
        images = rows.view(3, 30, -1).transpose(1, 2).contiguous()
        images[1, 4:7] = 0
        images[2, 0, 0], images[2, 4, 0] = 200, 1  # some releases stop at a box that meets no other
        return images

    usual = {"conf_thres": 0.5, "iou_thres": 0.3, "nc": 3, "max_time_img": 1e9}
    yield usual | {"prediction": head(0), "nc": 0, "max_det": 5}
    yield usual | {"prediction": (head(2), None), "multi_label": True, "max_wh": 5, "return_idxs": True}
    yield usual | {"prediction": head(0), "multi_label": True, "max_det": 3}
    yield usual | {"prediction": head(0), "multi_label": True, "classes": [2, 0], "max_nms": 8}
    yield usual | {"prediction": head(0), "classes": [1, 2], "agnostic": True, "return_idxs": True}
    yield usual | {"prediction": head(1), "multi_label": True, "rotated": True, "iou_thres": 0.5}


@replaces("ultralytics.utils.nms", "non_max_suppression", _heads, eager_only=True, keeps_halves=True)
def _non_max_suppression(
    original: Original,
    prediction: Any,
    conf_thres: float,
    iou_thres: float,
    classes: Any,
    agnostic: bool,
    multi_label: bool,
    max_det: int,
    nc: int,
    max_time_img: float,
    max_nms: int,
    max_wh: int,
    rotated: bool,
    end2end: bool,
    return_idxs: bool = False,
    labels: Any = None,
) -> Any:
    head = prediction[0] if isinstance(prediction, (list, tuple)) else prediction
    require(not end2end and head.shape[-1] != _END_TO_END_COLUMNS, "for a head that needs no NMS")
    require(0 <= conf_thres <= 1 and (LEAST_PROBIOU if rotated else 0) <= iou_thres <= 1, "for these thresholds")
    require(
        all(isinstance(most, Integral) and most >= 0 for most in (max_det, max_nms)), "for limits that are no counts"
    )
    require(not labels, "for labels given in advance")
    require(head.dim() == 3 and head.is_floating_point(), "for a prediction that is not a floating [B, 4 + C, N]")
    nc = nc or head.shape[1] - 4
    boxes, scores, extras = head.split([4, nc, head.shape[1] - 4 - nc], 1)
    search = _Search(boxes, scores, extras, conf_thres, iou_thres, 0 if agnostic else max_wh, max_nms, max_det)
    every_class, found = multi_label and nc > 1, None
    plain = head.is_cpu and head.dtype in (torch.float32, torch.float64) and not head.requires_grad
    if plain and every_class and not rotated and classes is None:
        found = search.in_one_call()
    found = found or list(search.image_by_image(every_class, classes, rotated))
    if labels is not None and not rotated:  # the releases that take labels also leave corners in the prediction
        head[:, :4] = corners_of(boxes, 1)
    rows, anchors = [image.rows for image in found], [image.anchors for image in found]
    return (rows, anchors) if return_idxs else rows


class _Found(NamedTuple):
    rows: Tensor
    anchors: Tensor


@dataclass
class _Search:
    """The head's parts are [images, fields, anchors]."""

    centred: Tensor
    scores: Tensor
    extras: Tensor
    score_threshold: float
    overlap_threshold: float
    class_step: float
    """Classes are moved apart by it, not labelled: the rounding of that sum is part of the result."""
    most_candidates: int
    most_detections: int

    def image_by_image(self, every_class: bool, classes: Any, rotated: bool) -> Iterator[_Found]:
        for image, passing in enumerate(indices_of_each((self.scores.amax(1) > self.score_threshold).unbind())):
            anchor, label, score = (
                self._candidates(image, passing, every_class, classes) if len(passing) else [passing] * 3
            )
            if not len(anchor):
                yield self._nothing()
                continue
            boxes = self.centred[image].index_select(1, anchor)
            boxes = (boxes if rotated else corners_of(boxes, 0)).T
            shift = label[:, None].to(torch.promote_types(boxes.dtype, torch.float32)) * self.class_step
            if rotated:
                apart = torch.cat([boxes[:, :2] + shift, boxes[:, 2:], self.extras[image, -1, anchor, None]], 1)
                kept = by_probiou(apart, score, self.overlap_threshold, self.most_detections)
            else:
                kept = ops.nms(boxes + shift, score, self.overlap_threshold, self.most_detections)
            anchor = anchor[kept]
            yield _Found(_rows(boxes[kept], score[kept], label[kept], self.extras[image].T[anchor]), anchor)

    def in_one_call(self) -> list[_Found] | None:
        """For upright boxes in every class. None past `most_candidates`, where ultralytics reorders equal scores."""
        room = min(self.most_detections, self.most_candidates, self.scores.shape[1] * self.scores.shape[2])
        centred, scores, labels, anchors, counts, candidates = torch.ops.mylib._offset_nms(
            self.centred.mT, self.scores.mT, self.overlap_threshold, self.score_threshold, room, self.class_step
        )
        sizes = torch.stack([counts, candidates], 1).tolist()
        if any(total > self.most_candidates for _, total in sizes):
            return None
        extras = self.extras.mT.gather(1, anchors.clamp(min=0)[..., None].expand(-1, -1, self.extras.shape[1]))
        rows = _rows(corners_of(centred), scores, labels, extras)
        return [_Found(rows[i, :n], anchors[i, :n]) if total else self._nothing() for i, (n, total) in enumerate(sizes)]

    def _candidates(self, image: int, anchor: Tensor, every_class: bool, classes: Any) -> tuple[Tensor, Tensor, Tensor]:
        table = self.scores[image].T[anchor]
        if every_class:
            row, label = (table > self.score_threshold).nonzero().unbind(1)
            anchor, score = anchor[row], table[row, label]
        else:
            score, label = table.max(1)
        if classes is not None:
            (wanted,) = (label[:, None] == torch.as_tensor(classes, device=label.device)).any(1).nonzero(as_tuple=True)
            anchor, label, score = anchor[wanted], label[wanted], score[wanted]
        best = best_first(score)[: self.most_candidates] if len(score) > self.most_candidates else slice(None)
        return anchor[best], label[best], score[best]

    def _nothing(self) -> _Found:
        device = self.scores.device
        return _Found(torch.zeros(0, 6 + self.extras.shape[1], device=device), torch.zeros(0, 1, device=device))


def _rows(boxes: Tensor, score: Tensor, label: Tensor, extras: Tensor) -> Tensor:
    return torch.cat([boxes, score[..., None], label.float()[..., None], extras], -1)
