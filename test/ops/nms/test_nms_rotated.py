import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw
from records._nms import greedy
from records._scenes import SCENES, turned

from mylib import ops

BAR = [0.0, 0, 20, 2, 45]


@pytest.fixture
def kept(device):
    """nms_rotated on boxes that are listed best first."""

    def run(boxes, iou_threshold, idxs=None):
        scores = -torch.arange(len(boxes), dtype=torch.float32, device=device)
        idxs = None if idxs is None else torch.tensor(idxs, device=device)
        return ops.nms_rotated(torch.tensor(boxes, device=device), scores, iou_threshold, idxs).tolist()

    return run


def test_crossed_bars_with_one_envelope_are_both_kept(kept):
    assert kept([BAR, [0, 0, 20, 2, -45], [0, 0, 20, 2, 47]], 0.5) == [0, 1]


def test_suppression_is_per_label(kept):
    assert kept([BAR, BAR, BAR], 0.5, [7, 10**12, 7]) == [0, 1]


def test_iou_must_be_strictly_greater(kept):
    boxes = [[0.0, 0, 4, 4, 30], [0, 0, 4, 2, 30]]
    assert kept(boxes, 0.5) == [0, 1]
    assert kept(boxes, math.nextafter(0.5, 0)) == [0]


@pytest.mark.parametrize(
    "box", [[math.nan, 0, 20, 2, 45], [0, 0, 20, 2, math.inf], [0, 0, 0, 2, 45], [0, 0, -20, -2, 45]]
)
def test_improper_box_is_kept_and_affects_no_other(kept, box):
    assert kept([box, BAR, BAR, box], 0.0) == [0, 1, 3]


def test_negative_threshold_suppresses_disjoint_boxes(kept):
    assert kept([BAR, [500, 0, 2, 2, 0], [9, 9, 0, 0, 0], [math.nan] * 5], -0.5) == [0, 3]


def test_a_sliver_of_denormal_width_still_overlaps(device):
    boxes = torch.tensor([[131.0, 154, 7, 37, 10], [130, 154, 8, 1e-40, -7]], dtype=torch.float64, device=device)
    assert ops.nms_rotated(boxes, torch.tensor([0.9, 0.8], device=device), 0.0).tolist() == [0]


def test_no_boxes_as_a_flat_tensor(kept):
    assert kept([], 0.5) == []


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    scene=st.sampled_from(sorted(SCENES)),
    count=st.sampled_from([30, 700]),
    threshold=st.sampled_from([-0.1, 0, 0.1, 0.5, 0.8]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    max_output=st.sampled_from([None, 20]),
)
def test_equals_greedy_selection_on_box_iou_rotated(seed, scene, count, threshold, dtype, max_output):
    draw = Draw(seed)
    boxes, scores = turned(draw, SCENES[scene](draw, count)).to(dtype), draw.normal(count).round(decimals=1)
    ious = ops.box_iou_rotated(boxes, boxes)
    expected = greedy(lambda i: ious[i], scores, threshold, None, max_output)
    assert torch.equal(ops.nms_rotated(boxes, scores, threshold, max_output=max_output), expected)
