import math

import pytest
import torch
from records import Draw
from records._boxes import plain_probiou
from records._rotated import rotated_detections
from support.yolo import in_radians, ultralytics_module

from mylib import ops


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("options", [{}, {"eps": 1e-7}, {"eps": 1e-3, "variance_floor": 0.5}], ids=str)
def test_values_and_gradients_follow_the_covariance_matrices(seed, options):
    first, second = (boxes.requires_grad_() for boxes in rotated_detections(Draw(seed), 70, 40).split([30, 40]))
    actual, expected = ops.box_probiou(first, second, **options), plain_probiou(first[:, None], second, **options)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(iou.square().sum(), (first, second)) for iou in (actual, expected))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("eps", [0.0, 1e-7])
def test_a_far_pair_has_the_same_bits_beside_near_ones(dtype, eps):
    """A vector of pairs that are all far apart skips most of the formula."""
    box = torch.tensor([[0, 0, 8, 4, 30]], dtype=dtype)
    far = (box + torch.tensor([500, 0, 0, 0, 0])).repeat(32, 1)
    mixed = far.clone()
    mixed[::2, 0] = 1
    results = []
    for others in (far.requires_grad_(), mixed.requires_grad_()):
        overlaps = ops.box_probiou(box, others, eps=eps)[0]
        assert not torch.autograd.grad(overlaps.sum(), others)[0][1::2].any()
        results.append(overlaps[1::2])
    assert torch.equal(*results)


@pytest.mark.parametrize("scale", [1.0, 0.01])
def test_eps_and_floor_give_the_values_of_ultralytics(scale):
    metrics = ultralytics_module("utils.metrics")
    boxes = rotated_detections(Draw(0), 60, 40) * torch.tensor([scale] * 4 + [1])
    if scale < 1:  # for a large flat box, its result is rounding noise
        boxes[:3, 2] = 0
    first, second = boxes.split(30)
    theirs = in_radians(first), in_radians(second)
    torch.testing.assert_close(
        ops.box_probiou(first, second, eps=1e-7), metrics.batch_probiou(*theirs), atol=1e-5, rtol=0
    )
    torch.testing.assert_close(
        ops.box_probiou(first, second, True, 1e-7, 0.01), metrics.probiou(*theirs, floor=0.01)[:, 0]
    )


def test_equal_boxes_give_exactly_one_and_no_gradient():
    boxes = rotated_detections(Draw(1), 50).float().requires_grad_()
    ious = ops.box_probiou(boxes, boxes.detach(), paired=True)
    assert (ious == 1).all()
    assert not torch.autograd.grad(ious.sum(), boxes)[0].any()


def test_a_side_of_zero_gives_zero_and_no_gradient():
    boxes = torch.tensor([[0.0, 0, 0, 2, 30], [0, 0, 3, 0, 0], [0, 0, 0, 0, 0], [0, 0, 3, 2, 0]], requires_grad=True)
    ious = ops.box_probiou(boxes[:3], boxes)
    assert not ious.any()
    assert not torch.autograd.grad(ious.sum(), boxes)[0].any()


def test_thin_and_nearly_equal_boxes_keep_their_digits_in_float32():
    first = torch.tensor([[500.0, 500, 800, 0.5, 37], [500, 500, 40, 30, 37]])
    second = first + torch.tensor([[0, 0, 0, 0, 0.02], [1e-3, 0, 1e-3, 0, 0]])
    actual = ops.box_probiou(first, second, paired=True)
    torch.testing.assert_close(actual.double(), plain_probiou(first, second), atol=1e-4, rtol=0)


def test_shifted_boxes_by_hand():
    """A shift of one standard deviation is a Bhattacharyya distance of 1/8. A distant box gives exactly 0."""
    boxes = torch.tensor([[0.0, 0, 12, 5, 0], [math.sqrt(12), 0, 5, 12, 90], [900, 0, 7, 9, 10]])
    near, far = ops.box_probiou(boxes[:1], boxes[1:])[0].tolist()
    assert near == pytest.approx(1 - math.sqrt(1 - math.exp(-1 / 8))) and far == 0
