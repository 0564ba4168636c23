import math

import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from records import Draw
from records._nms import best_first, plain_nms
from records._scenes import SCENES

from mylib import ops

A = [0.0, 0, 10, 10]
NAN, INF = math.nan, math.inf


@pytest.fixture
def kept(device):
    """nms, or batched_nms if there are `idxs`, on lists or CPU tensors."""

    def run(boxes, scores, iou_threshold=0.5, idxs=None, max_output=None):
        boxes, scores = torch.as_tensor(boxes).to(device), torch.as_tensor(scores).to(device)
        if idxs is None:
            return ops.nms(boxes, scores, iou_threshold, max_output).tolist()
        return ops.batched_nms(boxes, scores, torch.as_tensor(idxs).to(device), iou_threshold, max_output).tolist()

    return run


def apart(count):
    return torch.tensor(A) + 20 * torch.arange(count)[:, None]


def test_a_suppressed_box_suppresses_nothing(kept):
    assert kept([A, [3, 0, 13, 10], [6, 0, 16, 10]], [0.9, 0.8, 0.7]) == [0, 2]


@pytest.mark.parametrize("count", [3, 40, 1500])
def test_tied_scores_keep_index_order(kept, count):
    scores = (torch.arange(count) % 2).float()
    expected = [*range(1, count, 2), *range(0, count, 2)]
    assert kept(apart(count), scores) == expected
    assert kept(apart(count), scores, idxs=torch.arange(count) % 7) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_nan_ranks_first_and_zeros_tie(kept, dtype):
    scores = torch.tensor([-0.0, INF, -NAN, 0.0, -INF, NAN, -0.0, -1], dtype=dtype)
    assert kept(apart(8), scores) == [2, 5, 1, 0, 3, 6, 7, 4]


@pytest.mark.parametrize("count", [25, 300, 5000, 40_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scores_that_differ_in_their_last_bits_are_ordered(count, dtype):
    draw = Draw(count)
    steps = 1 + torch.finfo(dtype).eps * draw.indices(200, count).double()
    scores = (steps * torch.tensor([-1e30, 1e-30, 1, 3])[draw.indices(4, count)]).to(dtype)
    assert ops.nms(apart(count), scores, 0.5).tolist() == best_first(scores)


def test_negative_threshold_suppresses_disjoint_boxes(kept):
    assert kept(apart(4), [1.0, 4, 3, 2], -0.1) == [1]
    assert kept(apart(4), [1.0, 4, 3, 2], -0.1, idxs=[0, 1, 0, 1]) == [1, 2]


@pytest.mark.parametrize("threshold", [1.0, 1e300, INF, NAN])
def test_threshold_that_no_iou_exceeds(kept, threshold):
    assert kept([A, A], [1.0, 2], threshold) == [1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int16])
@pytest.mark.parametrize("height", [1, 3, 5, 7])
def test_iou_in_the_boxes_dtype_against_a_double_threshold(kept, dtype, height):
    boxes = torch.tensor([A, [0, 0, 10, height]]).to(dtype)
    iou = torch.tensor(height / 10, dtype=dtype if dtype == torch.float64 else torch.float32).item()
    assert kept(boxes, [2.0, 1], iou) == [0, 1]
    assert kept(boxes, [2.0, 1], math.nextafter(iou, 0)) == [0]


@pytest.mark.parametrize(
    "box", [[NAN, 0, 10, 10], [0, 0, INF, 10], [-INF, -INF, INF, INF], [10, 10, 0, 0], [5, 0, 5, 10]]
)
@pytest.mark.parametrize("idxs", [None, [3, 3, 3, 3]])
def test_improper_box_is_kept_and_affects_no_other(kept, box, idxs):
    assert kept([box, A, A, box], [4.0, 3, 2, 1], 0.0, idxs) == [0, 1, 3]


def test_classes_do_not_meet(kept):
    assert kept([[-11, -11, -1, -1], A], [2.0, 1], idxs=[1, 0]) == [0, 1]


@pytest.mark.parametrize(
    "idxs",
    [
        [100_000_000, 100_000_000, 100_000_001],
        [-(2**63), -(2**63), 2**63 - 1],
        [2**32, 2**32, 0],
        [0.25, 0.25, 0.5],
        [0.0, -0.0, 1.0],
        [NAN, -NAN, 1.0],
        [True, True, False],
    ],
)
def test_classes_are_exact_for_any_ids(kept, idxs):
    assert kept([A, A, A], [3.0, 2, 1], idxs=idxs) == [0, 2]


def test_no_boxes_as_a_flat_tensor(kept):
    assert kept([], []) == kept([], [], idxs=[]) == []


def test_max_output_of_zero_and_beyond_the_count(kept):
    assert kept(apart(2), [1.0, 2], max_output=0) == []
    assert kept(apart(2), [1.0, 2], max_output=2**63 - 1) == [1, 0]


def test_meta_tensors_get_the_longest_possible_result():
    boxes, scores = torch.empty(9, 4, device="meta"), torch.empty(9, device="meta")
    assert ops.nms(boxes, scores, 0.5).shape == (9,)
    assert ops.batched_nms(boxes, scores, scores.long(), 0.5, max_output=4).shape == (4,)


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("threshold", [-0.5, 0, 0.05, 1 / 3, 0.5, 0.9])
def test_awkward_scenes_match_torchvision(kept, scene, threshold):
    draw = Draw(0)
    dtype = torch.float64 if threshold == 0.05 else torch.float32
    boxes, scores = SCENES[scene](draw, 2500).to(dtype), draw.normal(2500).to(dtype)
    assert kept(boxes, scores, threshold) == torchvision.ops.nms(boxes, scores, threshold).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("threshold", [0, 0.6])
def test_scene_that_overloads_the_grid(dtype, threshold):
    draw = Draw(1)
    boxes = torch.cat([SCENES["slivers"](draw, 12_000), SCENES["broken"](draw, 500)]).to(dtype)
    boxes[:12_000, 1::2] /= 64
    scores = draw.normal(len(boxes)).to(dtype)
    assert torch.equal(ops.nms(boxes, scores, threshold), torchvision.ops.nms(boxes, scores, threshold))


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    scene=st.sampled_from(sorted(SCENES)),
    count=st.integers(0, 600),
    classes=st.sampled_from([1, 3, 200]),
    threshold=st.floats(-0.1, 1),
)
def test_batched_matches_the_reference(seed, scene, count, classes, threshold):
    draw = Draw(seed)
    boxes, scores = SCENES[scene](draw, count).float(), draw.normal(count).round(decimals=1)
    idxs = draw.indices(classes, count)
    assert torch.equal(ops.batched_nms(boxes, scores, idxs, threshold), plain_nms(boxes, scores, threshold, idxs=idxs))


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**16),
    scene=st.sampled_from(sorted(SCENES)),
    max_output=st.integers(1, 900),
    decimals=st.sampled_from([-3, 0, 6]),
    classes=st.sampled_from([1, 10]),
)
def test_max_output_gives_a_prefix(seed, scene, max_output, decimals, classes):
    draw = Draw(seed)
    boxes, scores = SCENES[scene](draw, 6000).float(), draw.normal(6000).round(decimals=decimals).float()
    arguments = boxes, scores, draw.indices(classes, 6000), 0.4
    assert torch.equal(ops.batched_nms(*arguments, max_output), ops.batched_nms(*arguments)[:max_output])
