import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import FLOAT_DTYPES, Draw
from records._scenes import SCENES
from records.multiclass_nms import plain_multiclass_nms

from mylib import ops

A, NEAR, FAR = [0.0, 0, 10, 10], [0.0, 0, 10, 9], [50.0, 50, 60, 60]


def test_named_and_padded_result(device):
    boxes = torch.tensor([[A, NEAR, FAR]], device=device)
    scores = torch.tensor([[[0.75, 0], [0.5, 0.625], [0.125, 0.875]]], device=device)
    found = ops.multiclass_nms(boxes, scores, 0.5, 0.125, 4)
    assert found.boxes.tolist() == [[FAR, A, NEAR, [0, 0, 0, 0]]]
    assert found.scores.tolist() == [[0.875, 0.75, 0.625, 0]]
    assert found.labels.tolist() == [[1, 0, 1, -1]]
    assert found.indices.tolist() == [[2, 0, 1, -1]]
    assert found.counts.tolist() == [3]


@pytest.mark.parametrize("class_major", [False, True])
def test_ties_go_by_box_and_then_by_class(device, class_major):
    scores = torch.ones(1, 2, 2, device=device)
    found = ops.multiclass_nms(torch.tensor([[A, FAR]], device=device), scores.mT if class_major else scores, 0.5, 0, 3)
    assert (found.indices.tolist(), found.labels.tolist()) == ([[0, 0, 1]], [[0, 1, 0]])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.7])
def test_filter_is_torchs_own_comparison(device, dtype, threshold):
    level = torch.tensor(threshold, dtype=dtype)
    scores = torch.stack([level, level.nextafter(level + 1), level.nextafter(level - 1), level * math.nan])
    assert (scores > threshold).tolist() == [False, True, False, False]
    found = ops.multiclass_nms(torch.tensor([[A]], device=device), scores[None, None].to(device), 0.5, threshold, 2)
    assert found.labels.tolist() == [[1, -1]]


@pytest.mark.parametrize(("shape", "max_output"), [((0, 3, 2), 4), ((2, 0, 2), 4), ((2, 3, 0), 4), ((2, 3, 2), 0)])
def test_empty_dimension(device, shape, max_output):
    boxes = torch.ones(*shape[:2], 4, device=device, requires_grad=True)
    scores = torch.ones(shape, device=device, requires_grad=True)
    found = ops.multiclass_nms(boxes, scores, 0.5, 0, max_output)
    assert found.counts.tolist() == [0] * shape[0]
    assert found.indices.tolist() == [[-1] * max_output] * shape[0]
    (found.boxes.sum() + found.scores.sum()).backward()
    assert not boxes.grad.any() and not scores.grad.any()


def test_gradient_sums_over_classes_and_ignores_padding(device):
    boxes = torch.tensor([[A, NEAR]], device=device, requires_grad=True)
    found = ops.multiclass_nms(boxes, torch.ones(1, 2, 2, device=device), 0.5, 0, 3)
    found.boxes.backward(torch.tensor([1, 2, math.nan], device=device)[None, :, None].expand(1, 3, 4))
    assert boxes.grad.tolist() == [[[3] * 4, [0] * 4]]


def test_integer_boxes_keep_their_dtype_and_scores_their_gradient(device):
    boxes = torch.tensor([[[0, 0, 2**40 + 1, 9]]], device=device)
    scores = torch.ones(1, 1, 1, device=device, requires_grad=True)
    found = ops.multiclass_nms(boxes, scores, 0.5, 0, 1)
    assert torch.equal(found.boxes, boxes)
    assert torch.autograd.grad(found.scores.sum(), scores)[0].item() == 1


def test_no_cap_on_candidates(device):
    boxes = torch.tensor([[A] * 40_000 + [FAR]], device=device)
    scores = torch.linspace(1, 0.5, 40_001, device=device)[None, :, None]
    assert ops.multiclass_nms(boxes, scores, 0.5, 0, 3).indices.tolist() == [[0, 40_000, -1]]


LAYOUTS = {
    "contiguous": lambda scores: scores,
    "class-major": lambda scores: scores.mT.contiguous().mT,
    "columns of a head": lambda scores: torch.cat([scores + 9, scores], 2)[..., scores.shape[2] :],
    "interleaved": lambda scores: torch.stack([scores, scores + 9], 3)[..., 0],
}


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**16),
    scene=st.sampled_from(sorted(SCENES)),
    count=st.sampled_from([1, 45, 400]),
    classes=st.sampled_from([1, 3, 37]),
    layout=st.sampled_from(sorted(LAYOUTS)),
    dtype=st.sampled_from(FLOAT_DTYPES),
    score_threshold=st.sampled_from([-math.inf, 0.3, 2]),
    max_output=st.integers(1, 60),
)
def test_matches_the_reference(seed, scene, count, classes, layout, dtype, score_threshold, max_output):
    draw = Draw(seed)
    boxes = SCENES[scene](draw, 2 * count).float().view(2, count, 4)
    scores = LAYOUTS[layout](draw.normal(2, count, classes).round(decimals=1).to(dtype))
    arguments = boxes, scores, 0.3, score_threshold, max_output
    found, expected = tuple(ops.multiclass_nms(*arguments)), plain_multiclass_nms(*arguments)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["contiguous", "class-major", "columns of a head"])
@pytest.mark.parametrize("max_output", [50, 3000])
def test_images_that_share_the_threads_give_what_one_thread_gives(layout, max_output):
    """The second image's boxes are all alike, so it needs more rounds than the first; the third has no candidate."""
    boxes, scores = SCENES[min(SCENES)](Draw(0), 3 * 4000).float().view(3, 4000, 4), torch.rand(3, 4000, 37)
    boxes[1], scores[2] = torch.tensor(A), 0
    arguments = boxes, LAYOUTS[layout](scores), 0.3, 0.9, max_output
    torch.set_num_threads(1)
    expected = tuple(ops.multiclass_nms(*arguments))
    torch.set_num_threads(8)
    torch.testing.assert_close(tuple(ops.multiclass_nms(*arguments)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("count", [4096, 4097, 8223])
def test_scores_at_the_ends_of_the_scans_groups_and_stretches_are_found(count, dtype):
    places = sorted({0, 31, 32, 4095, min(4096, count - 1), count - 2, count - 1})
    boxes, scores = torch.tensor([0.0, 0, 1, 1]) + 2 * torch.arange(count)[:, None], torch.zeros(count, dtype=dtype)
    scores[places], scores[33] = 1, torch.nan
    found = ops.multiclass_nms(boxes[None], scores[None, :, None], 0.5, 0.5, 10)
    assert found.indices[0, : found.counts[0]].tolist() == places
