"""nms_groups, and the modes that it shares with nms and batched_nms."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw
from records._nms import best_first
from records._scenes import SCENES, turned
from records.nms_groups import plain_nms_groups

from mylib import ops

MODES = ("iou", "iof", "ios")
WHOLE, PART = [0.0, 0, 10, 10], [1.0, 1, 4, 4]


@pytest.fixture
def groups(device):
    """nms_groups on lists or CPU tensors. It also checks that nms keeps the boxes that lead a group."""

    def run(boxes, scores, iou_threshold=0.5, idxs=None, mode="iou"):
        boxes, scores = torch.as_tensor(boxes).to(device), torch.as_tensor(scores).to(device)
        idxs = None if idxs is None else torch.as_tensor(idxs).to(device)
        leaders = ops.nms_groups(boxes, scores, iou_threshold, idxs, mode).tolist()
        if boxes.shape[-1] == 4:
            classes = () if idxs is None else (idxs,)
            kept = (ops.batched_nms if classes else ops.nms)(boxes, scores, *classes, iou_threshold, mode=mode)
            assert kept.tolist() == [index for index in best_first(scores) if leaders[index] == index]
        return leaders

    return run


@pytest.mark.parametrize(
    ("mode", "whole_is_better", "part_is_better"),
    [("iou", [0, 1], [0, 1]), ("iof", [0, 1], [1, 1]), ("ios", [0, 0], [1, 1])],
)
def test_a_box_inside_another(groups, mode, whole_is_better, part_is_better):
    for boxes in ([WHOLE, PART], [[5.0, 5, 10, 10, 30], [5, 4, 3, 3, 75]]):
        assert groups(boxes, [0.9, 0.8], mode=mode) == whole_is_better
        assert groups(boxes, [0.8, 0.9], mode=mode) == part_is_better
        assert groups(boxes, [0.8, 0.9], idxs=[0, 1], mode=mode) == [0, 1]


def test_the_best_suppressor_leads_and_not_the_nearest(groups):
    assert groups([[4.0, 0, 14, 10], WHOLE, [6, 0, 16, 10]], [0.1, 0.9, 0.8], 0.4) == [1, 1, 2]


def test_a_suppressed_box_leads_no_group(groups):
    assert groups([WHOLE, [3, 0, 13, 10], [6, 0, 16, 10]], [0.9, 0.8, 0.7]) == [0, 0, 2]


@pytest.mark.parametrize("mode", ["iof", "ios"])
def test_an_overlap_at_the_threshold_suppresses_nothing(groups, mode):
    boxes = [WHOLE, [5, 0, 25, 10]]
    assert groups(boxes, [2.0, 1], 0.5, mode=mode) == [0, 1]
    assert groups(boxes, [2.0, 1], math.nextafter(0.5, 0), mode=mode) == [0, 0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("box", [[math.nan, 0, 10, 10], [-math.inf, 0, math.inf, 10], [10, 10, 0, 0], [5, 0, 5, 10]])
def test_an_improper_box_is_a_group_of_its_own(groups, box, mode):
    assert groups([box, WHOLE, WHOLE, box], [4.0, 3, 2, 1], 0.0, mode=mode) == [0, 1, 1, 3]


def test_no_boxes(groups):
    assert groups([], []) == groups(torch.zeros(0, 5), [], idxs=[]) == []


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("scene", SCENES)
def test_awkward_scenes(groups, scene, mode):
    draw = Draw(MODES.index(mode))
    boxes, scores = SCENES[scene](draw, 700).float(), draw.normal(700).round(decimals=1).float()
    threshold = draw.choice(0.2, 1 / 3, 0.5)
    assert groups(boxes, scores, threshold, mode=mode) == plain_nms_groups(boxes, scores, threshold, mode=mode).tolist()


@pytest.mark.parametrize("mode", ["iou", "ios"])
def test_scene_that_overloads_the_grid(mode):
    draw = Draw(1)
    boxes, scores = SCENES["slivers"](draw, 12_000).float(), draw.normal(12_000)
    boxes[:, 1::2] /= 64
    leaders = ops.nms_groups(boxes, scores, 0.6, mode=mode)
    kept = ops.nms(boxes, scores, 0.6, mode=mode)
    hits = ops.box_iou(boxes[kept], boxes[::16], mode=mode) > 0.6
    assert hits.any(0).all() and torch.equal(kept[hits.byte().argmax(0)], leaders[::16])


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    scene=st.sampled_from(["spread", "piled", "lattice", "broken"]),
    count=st.integers(0, 200),
    classes=st.sampled_from([1, 3]),
    threshold=st.floats(-0.1, 1),
    mode=st.sampled_from(MODES),
)
def test_matches_the_reference(seed, scene, count, classes, threshold, mode):
    draw = Draw(seed)
    boxes, scores = SCENES[scene](draw, count).float(), draw.normal(count).round(decimals=1)
    arguments = boxes, scores, threshold, draw.indices(classes, count), mode
    assert torch.equal(ops.nms_groups(*arguments), plain_nms_groups(*arguments))


@pytest.mark.parametrize("mode", MODES)
def test_rotated_boxes_match_shapely(groups, mode):
    draw = Draw(3)
    boxes, scores = turned(draw, SCENES["spread"](draw, 500)), draw.normal(500)
    boxes[:, 4] = draw.uniform(-180, 180, 500)
    leaders = groups(boxes, scores, 0.25, mode=mode)
    assert leaders == plain_nms_groups(boxes, scores, 0.25, mode=mode).tolist() and 100 < len(set(leaders)) < 450
