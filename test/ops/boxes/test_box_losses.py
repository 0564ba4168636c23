import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from records import Draw
from records._rotated import plain_iou, rotated_detections

from mylib import ops
from mylib.ops._definition import definition_of

LOSSES = ("generalized_box_iou_loss", "distance_box_iou_loss", "complete_box_iou_loss")
ROTATED = pytest.mark.parametrize(
    "loss", [ops.box_iou_rotated_loss, definition_of("box_iou_rotated_loss")], ids=["kernel", "definition"]
)
grid_box = st.tuples(*[st.integers(0, 3)] * 2, *[st.integers(1, 4)] * 2)


def with_gradients(function, *rows, dtype=torch.float64):
    leaves = [torch.tensor(row, dtype=dtype, requires_grad=True) for row in rows]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result.sum(), leaves)


@pytest.mark.parametrize("name", LOSSES)
@given(pairs=st.lists(st.tuples(grid_box, grid_box), min_size=1, max_size=20))
def test_ties_get_torchvisions_values_and_gradients(name, pairs):
    rows = [[[x, y, x + w, y + h] for x, y, w, h in side] for side in zip(*pairs, strict=True)]
    torch.testing.assert_close(*(with_gradients(getattr(space, name), *rows) for space in (ops, torchvision.ops)))


def test_a_flat_box_has_a_finite_ciou_gradient():
    loss, *gradients = with_gradients(ops.complete_box_iou_loss, [1, 5, 9, 5], [1, 2, 9, 8], dtype=torch.float32)
    assert loss.item() == pytest.approx(1.024, abs=1e-3)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("eps", [1e-7, 0.0])
def test_a_point_has_a_finite_loss_and_gradient(name, eps):
    loss, *gradients = with_gradients(lambda a, b: getattr(ops, name)(a, b, eps=eps), [3, 3, 3, 3], [3, 3, 3, 3])
    assert loss.item() == 1
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("name", LOSSES)
def test_the_mean_of_no_boxes_is_a_zero_in_the_graph(name):
    boxes = torch.zeros(0, 4, requires_grad=True)
    loss = getattr(ops, name)(boxes, boxes.detach(), "mean")
    loss.backward()
    assert loss.item() == 0 and boxes.grad.shape == (0, 4)


@pytest.mark.parametrize("seed", range(5))
def test_rotated_loss_is_one_less_shapelys_iou(seed):
    first, second = rotated_detections(Draw(seed), 400, 30).split(200)
    expected = plain_iou(first, second, paired=True)
    assert (expected > 0).sum() > 20
    torch.testing.assert_close(ops.box_iou_rotated_loss(first, second), 1 - expected, atol=1e-9, rtol=0)


@ROTATED
@pytest.mark.parametrize("angle", [0, 90, 180, -270])
def test_rotated_loss_where_edges_coincide(loss, angle):
    sides, width = ((4, 2), 2) if angle % 180 == 0 else ((2, 4), 3)
    value, gradient, _ = with_gradients(loss, [0, 0, *sides, angle], [1, 0, 4, 2, 0])
    assert value.item() == pytest.approx(0.4)
    assert (-gradient[0].item(), -gradient[width].item()) == pytest.approx((0.32, 0.04))


@ROTATED
@given(boxes=st.tuples(grid_box, grid_box), angles=st.tuples(*[st.sampled_from([0, 90, 180, 45])] * 2))
def test_rotated_slopes_lie_between_the_one_sided_ones(loss, boxes, angles):
    rows = [[*box, angle] for box, angle in zip(boxes, angles, strict=True)]
    value, *gradients = with_gradients(loss, *rows)
    step = 1e-6
    moved = torch.tensor(rows).flatten() + step * torch.cat([torch.eye(10), -torch.eye(10)]).double()
    ahead, behind = ((1 - ops.box_iou_rotated(*moved.split(5, 1), paired=True) - value) / step).split(10)
    slopes = torch.cat(gradients)
    assert (slopes >= ahead.minimum(-behind) - 1e-4).all() and (slopes <= ahead.maximum(-behind) + 1e-4).all()


@ROTATED
def test_rotated_loss_of_empty_distant_and_nan_boxes(loss):
    others = [[0, 0, 0, 2, 10], [0, 0, -3, -2, 10], [9, 9, 3, 2, 10]]
    values, *gradients = with_gradients(loss, others, [0, 0, 4, 2, 0])
    assert values.tolist() == [1, 1, 1] and not any(gradient.any() for gradient in gradients)
    spoiled = torch.ones(5, 5).fill_diagonal_(math.inf)
    assert loss(spoiled, torch.ones(5)).isnan().all() and loss(torch.ones(5), spoiled * 0).isnan().all()
