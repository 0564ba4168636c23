"""The NMS family's CUDA paths that small samples miss: several tiles, several chunks, and early exits."""

import math

import pytest
import torch
from records import Draw
from records._nms import detections
from records._scenes import SCENES, turned

from emulator import ASCENDING, DESCENDING, H100, SHUFFLED, cuda_kernels
from mylib import ops

ORDERS = [ASCENDING, DESCENDING, SHUFFLED]


def assert_as_on_the_cpu(function, *arguments, order=SHUFFLED, **options):
    with cuda_kernels(order) as log:
        actual = function(*arguments, **options)
    assert log.calls
    torch.testing.assert_close(actual, function(*arguments, **options), equal_nan=True)
    return actual


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("max_output", [None, 1100, 120])
def test_several_tiles(order, max_output):
    draw = Draw(order)
    boxes, scores = SCENES["spread"](draw, 2300).float(), draw.normal(2300).round(decimals=1)
    kept = assert_as_on_the_cpu(ops.batched_nms, boxes, scores, draw.indices(2, 2300), 0.1, max_output, order=order)
    assert len(kept) == max_output or len(kept) > 1100


@pytest.mark.parametrize("order", ORDERS)
def test_short_output_that_never_fills(order):
    draw = Draw(order)
    boxes, scores = SCENES["piled"](draw, 1700), draw.normal(1700)
    assert len(assert_as_on_the_cpu(ops.nms, boxes, scores, 0.4, 128, order=order)) < 128


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_list_that_is_too_long_to_rank_by_counting_and_fills_its_output_in_the_first_chunk(dtype):
    draw = Draw(0)
    scores = draw.normal(12_400).round(decimals=2).to(dtype)
    assert len(assert_as_on_the_cpu(ops.nms, SCENES["spread"](draw, 12_400), scores, 0.5, 200)) == 200


def test_three_chunks():
    draw = Draw(0)
    assert_as_on_the_cpu(
        ops.nms_groups, SCENES["lattice"](draw, 8300).float(), draw.normal(8300).float(), 0.2, mode="ios"
    )


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("count", "mode"), [(129, "iof"), (1024, "iou"), (1025, "ios")])
def test_lists_around_the_longest_that_is_not_ranked(order, count, mode):
    draw = Draw(order)
    boxes, scores = detections(draw, count).float(), draw.normal(count).round(decimals=1).float()
    assert_as_on_the_cpu(ops.batched_nms, boxes, scores, draw.indices(2, count), 0.6, 40, mode, order=order)
    assert_as_on_the_cpu(ops.nms_groups, boxes, scores, 0.6, mode=mode, order=order)


@pytest.mark.parametrize("count", [300, 4096])
def test_scores_are_ranked_without_torch(count):
    draw = Draw(0)
    boxes, scores = detections(draw, count).float(), draw.normal(count).float()
    with cuda_kernels(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.nms(boxes, scores, 0.5)
    called = {event.name for event in profile.events()}
    assert "aten::new_empty" in called and not any("sort" in name for name in called)


@pytest.mark.parametrize(("order", "gpu"), [(ASCENDING, {}), (DESCENDING, {"gpu": H100}), (SHUFFLED, {})])
def test_fusion_with_several_fused_boxes_a_thread(order, gpu):
    draw = Draw(order)
    arguments = SCENES["spread"](draw, 450), draw.uniform(0, 1, 450), 0.2, draw.indices(1 + 4 * order, 450)
    with cuda_kernels(order, **gpu):
        actual = ops.fuse_boxes(*arguments)
    torch.testing.assert_close(actual, ops.fuse_boxes(*arguments), rtol=0, atol=0)
    assert 128 < len(actual[0]) < 450


@pytest.mark.parametrize("count", [100, 1100])
def test_chain_in_which_every_other_box_survives(count):
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(count)[:, None] * torch.tensor([3, 0, 3, 0])
    assert assert_as_on_the_cpu(ops.nms, boxes, torch.ones(count), 0.5).tolist() == list(range(0, count, 2))
    shuffled = Draw(0).normal(count).argsort()
    kept = assert_as_on_the_cpu(ops.nms, boxes[shuffled], -shuffled.float(), 0.5)
    assert shuffled[kept].tolist() == list(range(0, count, 2))


@pytest.mark.parametrize("scene", ["lattice", "broken", "minute"])
@pytest.mark.parametrize("threshold", [-0.5, 0, 1 / 3, math.nan])
def test_awkward_boxes_and_scores(scene, threshold):
    draw = Draw(0)
    boxes = SCENES[scene](draw, 90).float()
    scores = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1])[draw.indices(7, 90)]
    assert_as_on_the_cpu(ops.nms, boxes, scores, threshold)
    assert_as_on_the_cpu(ops.nms_rotated, turned(draw, boxes).float(), scores, threshold)
    for mode in ("iou", "iof", "ios"):
        assert_as_on_the_cpu(ops.nms_groups, boxes, scores, threshold, mode=mode)
        assert_as_on_the_cpu(ops.nms_groups, turned(draw, boxes).float(), scores, threshold, mode=mode)
    assert_as_on_the_cpu(ops.fuse_boxes, boxes, scores, threshold)
    assert_as_on_the_cpu(ops.fast_nms, boxes, scores, threshold)
    assert_as_on_the_cpu(ops.soft_nms, boxes, scores, threshold, score_threshold=-math.inf, max_output=70)


@pytest.mark.parametrize("order", ORDERS)
def test_fast_nms_with_more_slices_than_blocks_for_each(order):
    draw = Draw(order)
    boxes, scores = SCENES["spread"](draw, 2300).float(), draw.normal(2300).round(decimals=1)
    kept = assert_as_on_the_cpu(ops.fast_nms, boxes, scores, 0.1, draw.indices(2, 2300), order=order)
    assert 0 < len(kept) < 2300
    for metric in ("iou", "probiou"):
        rotated = turned(draw, SCENES["piled"](draw, 300))
        assert_as_on_the_cpu(ops.fast_nms, rotated, scores[:300], 0.6, None, 20, metric, order=order)


def test_rotated_chunks():
    draw = Draw(2)
    boxes = turned(draw, SCENES["spread"](draw, 4200))
    assert_as_on_the_cpu(ops.nms_rotated, boxes, draw.normal(4200), 0.2, draw.indices(2, 4200))


@pytest.mark.parametrize(("images", "max_output"), [(18, 40), (3, 1030)])
def test_images_that_end_at_different_points(images, max_output):
    """More images than blocks for a short output, and more than a chunk of candidates for a long one."""
    draw = Draw(0)
    count = 4400 // images
    boxes = detections(draw, images * count).view(images, count, 4).float()
    scores = (draw.uniform(0, 1, images, count, 3) + torch.linspace(-1, 0, images)[:, None, None]).float()
    found = assert_as_on_the_cpu(ops.multiclass_nms, boxes, scores, 0.7, 0.01, max_output)
    assert found.counts[0] == 0 < found.counts[-1]


@pytest.mark.parametrize(("dtype", "gpu"), [(torch.float32, {}), (torch.float64, {"gpu": H100})])
@pytest.mark.parametrize("passing", [0, 1, 512, 513, 1100, 2100])
def test_scores_above_the_threshold_are_ranked_with_ties_in_order(passing, dtype, gpu):
    """A box has 150 classes, which never suppress each other, so the result is the ranking itself."""
    draw = Draw(passing)
    scores = draw.uniform(1, 2, 2100).round(decimals=2).to(dtype)
    scores[torch.randperm(2100)[passing:]] = torch.tensor([0.5, math.nan], dtype=dtype).repeat(1050)[passing:]
    boxes = (torch.tensor([0.0, 0, 1, 1]) + 2 * torch.arange(14)[:, None])[None]
    with cuda_kernels(**gpu):
        found = ops.multiclass_nms(boxes, scores.view(1, 14, 150), 0.5, 0.5, 2100)
    expected = scores.nan_to_num().argsort(descending=True, stable=True)[:passing]
    assert found.counts.tolist() == [passing]
    assert torch.equal((found.indices * 150 + found.labels)[0, :passing], expected)


@pytest.mark.parametrize("order", ORDERS)
def test_soft_nms_with_several_boxes_a_thread(order):
    draw = Draw(order)
    boxes, scores = detections(draw, 1100), draw.uniform(0, 1, 1100)
    assert_as_on_the_cpu(ops.soft_nms, boxes, scores, method="gaussian", max_output=15, order=order)


def test_iou_matrix_of_more_tasks_than_blocks():
    draw = Draw(0)
    boxes = turned(draw, detections(draw, 300))
    assert_as_on_the_cpu(ops.box_iou_rotated, boxes[:70], boxes)
    assert_as_on_the_cpu(ops.box_iou_rotated, boxes.flip(0), boxes, paired=True)
