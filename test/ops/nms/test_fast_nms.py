import math

import pytest
import torch
from records import Draw
from records._nms import best_first, detections
from records._rotated import rotated_detections
from support.yolo import in_radians, ultralytics_module

from mylib import ops

KINDS = ("upright", "rotated", "probiou")


def scene(kind, seed, count, canvas=200):
    draw = Draw(seed, "large" if count > 500 else "small")
    boxes = (detections if kind == "upright" else rotated_detections)(draw, count, canvas).float()
    return boxes, draw.normal(count).float(), "probiou" if kind == "probiou" else "iou"


def by_the_matrix(kind, boxes, scores, threshold, idxs=None):
    order = torch.tensor(best_first(scores))
    overlap = {"upright": ops.box_iou, "rotated": ops.box_iou_rotated, "probiou": ops.box_probiou}[kind]
    hits = overlap(boxes[order], boxes[order]).double() > threshold
    if idxs is not None:
        hits &= idxs[order, None] == idxs[order]
    return order[~hits.triu(1).any(0)]


def test_a_dropped_box_still_suppresses():
    boxes, scores = torch.tensor([[0.0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10]]), torch.tensor([0.9, 0.8, 0.7])
    assert ops.nms(boxes, scores, 0.5).tolist() == [0, 2]
    assert ops.fast_nms(boxes, scores, 0.5).tolist() == [0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("threshold", [-0.5, 0.0, 0.02, 0.45, 0.7, 0.95, 1.0])
@pytest.mark.parametrize(("count", "canvas"), [(90, 200), (1500, 100), (1500, 3000)])
def test_the_indices_find_every_pair_of_the_matrix(kind, threshold, count, canvas):
    boxes, scores, metric = scene(kind, count + canvas, count, canvas)
    scores = scores.round(decimals=1)  # ties
    if kind == "probiou":  # the matrix uses other exponentials, so rounding must decide nothing
        boxes, threshold = boxes.double(), threshold or 1e-6
    for idxs in (None, torch.arange(count) % 2):
        expected = by_the_matrix(kind, boxes, scores, threshold, idxs)
        assert torch.equal(ops.fast_nms(boxes, scores, threshold, idxs, metric=metric), expected)
        assert torch.equal(ops.fast_nms(boxes, scores, threshold, idxs, 40, metric), expected[:40])


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_box_is_kept_and_affects_no_other(kind):
    boxes, scores, metric = scene(kind, 0, 600)
    boxes[:5, 0], boxes[5:10, 3], boxes[10:15, 2:4] = math.nan, math.inf, 0 if kind != "upright" else boxes[10:15, :2]
    kept = ops.fast_nms(boxes, scores, 0.4, metric=metric)
    assert sorted(kept[kept < 15].tolist()) == list(range(15))
    assert torch.equal(kept[kept >= 15] - 15, ops.fast_nms(boxes[15:], scores[15:], 0.4, metric=metric))


@pytest.mark.parametrize("seed", range(3))
def test_probiou_keeps_what_ultralytics_keeps(seed):
    metrics, nms = ultralytics_module("utils.metrics"), ultralytics_module("utils.nms")
    boxes, scores, _ = scene("probiou", seed, 600)
    expected = nms.TorchNMS.fast_nms(in_radians(boxes), scores, 0.7, iou_func=metrics.batch_probiou)
    assert torch.equal(ops.fast_nms(boxes, scores, 0.7, metric="probiou"), expected)
