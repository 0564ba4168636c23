import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw
from records._nms import detections
from records._scenes import SCENES
from records.fuse_boxes import plain_fuse_boxes

from mylib import ops

A, SHIFTED, FAR = [0.0, 0, 10, 10], [2.0, 0, 12, 10], [50.0, 50, 60, 60]
NAN, INF = math.nan, math.inf


@pytest.fixture
def fused(device):
    def run(boxes, scores, iou_threshold=0.5, idxs=None, models=1):
        boxes, scores = torch.as_tensor(boxes).to(device), torch.as_tensor(scores).to(device)
        idxs = None if idxs is None else torch.as_tensor(idxs).to(device)
        return tuple(part.cpu() for part in ops.fuse_boxes(boxes, scores, iou_threshold, idxs, models))

    return run


def assert_fused(actual, boxes, scores):
    expected = torch.tensor(boxes).view(-1, 4), torch.tensor(scores)
    torch.testing.assert_close(actual[:2], expected, equal_nan=True)


def test_a_box_is_the_weighted_mean_and_its_score_the_mean(fused):
    assert_fused(fused([A, FAR, SHIFTED], [0.75, 0.6, 0.25]), [FAR, [0.5, 0, 10.5, 10]], [0.6, 0.5])


def test_a_box_that_few_models_found_loses_score(fused):
    assert_fused(fused([A, FAR, A], [0.75, 0.6, 0.25], models=2), [A, FAR], [0.5, 0.3])
    assert_fused(fused([A, A, A], [0.5, 0.5, 0.5], models=2), [A], [0.5])


def test_a_box_joins_the_one_it_overlaps_most_and_the_older_of_equals(fused):
    right = [6.0, 0, 16, 10]
    assert_fused(fused([A, right, [4, 0, 14, 10]], [1.0, 0.75, 0.25], 0.4), [A, [5.5, 0, 15.5, 10]], [1, 0.5])
    assert_fused(fused([A, right, [3, 0, 13, 10]], [1.0, 0.8, 0.5], 0.4), [right, [1, 0, 11, 10]], [0.8, 0.75])


def test_a_box_is_measured_against_the_mean_so_far(fused):
    boxes = [A, [3, 0, 13, 10], [4.5, 0, 14.5, 10]]  # the last has an IoU of 0.38 with the first
    assert_fused(fused(boxes, [1.0, 1, 1]), [[2.5, 0, 12.5, 10]], [1.0])


def test_an_iou_at_the_threshold_does_not_fuse(fused):
    assert [len(fused([A, [0, 0, 10, 5]], [1.0, 1], t)[0]) for t in (0.5, math.nextafter(0.5, 0))] == [2, 1]


def test_thresholds_out_of_range(fused):
    assert [len(fused([A, A, FAR], [1.0, 1, 1], t)[0]) for t in (-0.1, 1, INF, NAN)] == [1, 3, 3, 3]


@pytest.mark.parametrize("idxs", [[2**40, 2**40, -7], [0.25, 0.25, 0.5], [True, True, False], [NAN, NAN, 1.0]])
def test_classes_stay_apart_and_come_back(fused, idxs):
    expected = torch.tensor(idxs)[[2, 0]]
    torch.testing.assert_close(fused([A, A, A], [0.5, 0.4, 0.9], idxs=idxs)[2], expected, equal_nan=True)


def test_empty_boxes_and_negative_scores_are_left_out(fused):
    assert_fused(fused([A, [5, 0, 5, 10], SHIFTED], [0.5, 0.9, -0.1]), [A], [0.5])
    assert_fused(fused([A], [-1.0]), [], [])
    assert_fused(fused([], []), [], [])


def test_an_inverted_box_is_turned_round(fused):
    assert_fused(fused([[10.0, 0, 0, 10], [0, 10, 10, 0]], [0.5, 0.5]), [A], [0.5])


def test_scores_of_zero_leave_the_box_in_place(fused):
    assert_fused(fused([A, SHIFTED], [0.0, 0.0]), [A], [0.0])


@pytest.mark.parametrize(("box", "score"), [([NAN, 0, 10, 10], 0.9), ([0, 0, INF, 10], 0.9), (A, NAN), (A, INF)])
@pytest.mark.parametrize("threshold", [0.0, -1.0])
def test_a_value_that_is_not_finite_reaches_no_other_box(fused, box, score, threshold):
    assert_fused(fused([A, box, SHIFTED], [0.5, score, 0.5], threshold), [box, [1, 0, 11, 10]], [score, 0.5])


def test_integer_boxes_give_float32(fused):
    assert_fused(fused([[0, 0, 10, 10], [1, 0, 11, 10]], [0.5, 0.5]), [[0.5, 0, 10.5, 10]], [0.5])


@pytest.mark.parametrize(("models", "threshold"), [(1, 0.55), (3, 0.55), (4, 0.2)])
def test_matches_ensemble_boxes(fused, models, threshold):
    ensemble_boxes = pytest.importorskip("ensemble_boxes")
    draw = Draw(models, "large")
    boxes, scores, idxs = (detections(draw, 900) + 100) / 400, draw.uniform(0, 1, 900), draw.indices(3, 900)
    lists = [[part.tolist() for part in tensor.chunk(models)] for tensor in (boxes, scores, idxs)]
    expected = [torch.from_numpy(part) for part in ensemble_boxes.weighted_boxes_fusion(*lists, iou_thr=threshold)]
    assert 50 < len(expected[0]) < 850
    actual = [part.double() for part in fused(boxes, scores, threshold, idxs, models)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)  # the package sums in float32


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**16),
    scene=st.sampled_from(["spread", "piled", "mixed_sizes", "outliers", "slivers", "broken"]),
    count=st.integers(0, 400),
    classes=st.sampled_from([1, 4]),
    threshold=st.floats(-0.1, 0.95),
)
def test_matches_the_reference(seed, scene, count, classes, threshold):
    draw = Draw(seed)
    arguments = SCENES[scene](draw, count), draw.uniform(0, 1, count), threshold, draw.indices(classes, count), 2
    torch.testing.assert_close(ops.fuse_boxes(*arguments), plain_fuse_boxes(*arguments), equal_nan=True)


def test_many_copies_of_a_scene_fuse_alike():
    """Testing all pairs would take minutes here."""
    draw = Draw(0)
    boxes, scores = SCENES["spread"](draw, 400), draw.uniform(0, 1, 400)
    shifts = 1000 * torch.cartesian_prod(torch.arange(32), torch.arange(32)).repeat(1, 2)
    once = ops.fuse_boxes(boxes, scores, 0.3)
    everywhere = ops.fuse_boxes((boxes + shifts[:, None]).flatten(0, 1), scores.repeat(len(shifts)), 0.3)
    torch.testing.assert_close(everywhere[0], (once[0][:, None] + shifts).flatten(0, 1))
    assert torch.equal(everywhere[1], once[1].repeat_interleave(len(shifts)))
