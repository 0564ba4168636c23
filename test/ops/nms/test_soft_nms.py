import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw
from records._nms import detections
from records._scenes import SCENES
from records.soft_nms import plain_soft_nms

from mylib import ops

A, HALF, FAR = [0.0, 0, 10, 10], [0.0, 0, 10, 5], [50.0, 50, 60, 60]


@pytest.fixture
def taken(device):
    def run(boxes, scores, idxs=None, **options):
        idxs = None if idxs is None else torch.tensor(idxs, device=device)
        result = ops.soft_nms(
            torch.tensor(boxes, device=device), torch.tensor(scores, device=device), idxs=idxs, **options
        )
        return result[0].tolist(), result[1].tolist()

    return run


def test_linear_decay_changes_the_order(taken):
    assert taken([A, HALF, FAR], [1, 0.75, 0.5]) == ([0, 2, 1], [1, 0.5, 0.375])


def test_linear_decay_needs_an_iou_above_the_threshold(taken):
    assert taken([A, HALF], [1, 0.75], iou_threshold=0.5) == ([0, 1], [1, 0.75])


def test_gaussian_decay_ignores_the_threshold(taken):
    _, scores = taken([A, HALF], [1, 0.75], iou_threshold=0.9, sigma=0.25, method="gaussian")
    assert scores == pytest.approx([1, 0.75 / math.e])


def test_every_score_under_the_threshold_gives_nothing(taken):
    assert taken([A, FAR], [1e-4, 1e-5]) == ([], [])


def test_score_at_the_threshold_stays(taken):
    assert taken([A, A], [1, 0.5], score_threshold=0) == ([0, 1], [1, 0])
    assert taken([A], [0.7], score_threshold=0.7)[0] == [0]  # though float32's 0.7 is under the double


def test_nan_score_is_dropped(taken):
    assert taken([A, HALF], [math.nan, 0.5]) == ([1], [0.5])


def test_ties_keep_index_order_across_classes(taken):
    assert taken([A, A, A, A], [0.5] * 4, idxs=[9, -3, 4, -3]) == ([0, 1, 2], [0.5] * 3)


@pytest.mark.parametrize("box", [[math.nan, 0, 10, 10], [0, 0, math.inf, 10], [10, 10, 0, 0], [5, 0, 5, 10]])
def test_improper_box_keeps_its_score_and_lowers_none(taken, box):
    assert taken([box, A, box], [1, 0.5, 0.25], method="gaussian") == ([0, 1, 2], [1, 0.5, 0.25])


def test_no_boxes_as_a_flat_tensor(taken):
    assert taken([], []) == ([], [])


@pytest.mark.parametrize("method", ["linear", "gaussian"])
def test_matches_opencv(method):
    cv2 = pytest.importorskip("cv2")
    draw = Draw(3)
    boxes, scores = (detections(draw, 200) * 10).int(), draw.uniform(0, 1, 200).float()
    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).numpy()
    code = getattr(cv2.dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    expected_scores, expected = cv2.dnn.softNMSBoxes(rectangles, scores.numpy(), 1e-3, 0.3, 0, 0.5, code)
    indices, lowered = ops.soft_nms(boxes, scores, method=method)
    assert indices.tolist() == expected.tolist()
    torch.testing.assert_close(lowered, torch.from_numpy(expected_scores))


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    scene=st.sampled_from(sorted(SCENES)),
    count=st.sampled_from([1, 33, 64, 250]),
    classes=st.sampled_from([1, 4]),
    method=st.sampled_from(["linear", "gaussian"]),
    score_threshold=st.sampled_from([-math.inf, 0, 0.3]),
    max_output=st.sampled_from([None, 0, 25]),
)
def test_matches_the_reference(seed, scene, count, classes, method, score_threshold, max_output):
    draw = Draw(seed)
    boxes, scores = SCENES[scene](draw, count).float(), draw.uniform(-0.3, 1, count)
    arguments = boxes, scores, 0.2, 0.5, score_threshold, method, draw.indices(classes, count), max_output
    torch.testing.assert_close(ops.soft_nms(*arguments), plain_soft_nms(*arguments), rtol=1e-12, atol=0)
