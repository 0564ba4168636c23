import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from records import Draw
from records._nms import detections

from mylib import ops

OVERLAPS = ("box_iou", "generalized_box_iou", "distance_box_iou", "complete_box_iou")
for_overlaps = pytest.mark.parametrize("name", OVERLAPS)
# On a coarse grid, corners coincide and boxes touch all the time.
grid_boxes = st.lists(st.tuples(*[st.integers(0, 4)] * 2, *[st.integers(1, 4)] * 2), min_size=1, max_size=20).map(
    lambda rows: torch.tensor([[x, y, x + w, y + h] for x, y, w, h in rows], dtype=torch.float32)
)


def with_gradients(function, *tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    weights = torch.arange(1, result.numel() + 1).reshape(result.shape).sin()
    return result.detach(), *torch.autograd.grad((result * weights).sum(), leaves)


def test_modes():
    first, second = torch.tensor([[0.0, 0, 10, 10]]), torch.tensor([[5.0, 0, 15, 5], [2, 2, 4, 4]])
    torch.testing.assert_close(ops.box_iou(first, second), torch.tensor([[0.2, 0.04]]))
    torch.testing.assert_close(ops.box_iou(first, second, mode="iof"), torch.tensor([[0.25, 0.04]]))
    torch.testing.assert_close(ops.box_iou(first, second, mode="ios"), torch.tensor([[0.5, 1.0]]))


@pytest.mark.parametrize("mode", ["iou", "iof", "ios"])
@pytest.mark.parametrize("paired", [False, True])
def test_rotated_boxes_at_no_angle_have_the_same_modes(mode, paired):
    first, second = detections(Draw(0), 60, 40).split(30)
    turned = [torch.nn.functional.pad(ops.box_convert(b, "xyxy", "cxcywh"), (0, 1)) for b in (first, second)]
    expected = ops.box_iou(first, second, paired=paired, mode=mode)
    assert expected.any()
    torch.testing.assert_close(ops.box_iou_rotated(*turned, paired, mode), expected)
    torch.testing.assert_close(ops.box_iou(*turned, "cxcywhr", paired, mode), expected)


@pytest.mark.skipif(not hasattr(torch.ops.torchvision, "box_iou_rotated"), reason="torchvision has no rotated IoU")
@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr", "xyxyxyxy"])
def test_rotated_formats_are_torchvisions(fmt):
    draw = Draw(1)
    boxes = torch.cat([draw.uniform(10, 30, 20, 4), draw.uniform(-180, 180, 20, 1)], 1).float()
    first, second = ops.box_convert(boxes, "cxcywhr", fmt).split(10)
    expected = torchvision.ops.box_iou(first, second, fmt)
    torch.testing.assert_close(ops.box_iou(first, second, fmt), expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="must have shape"):
        ops.box_iou(first[:, :4], second, fmt)


@for_overlaps
@given(first=grid_boxes, second=grid_boxes)
def test_ties_get_torchvisions_values_and_gradients(name, first, second):
    # A small shift keeps boxes from touching, where releases of torch disagree on the slope of clamp.
    first, second = (boxes + torch.tensor([0, 0, 0.25, 0.25]) for boxes in (first, second))
    actual, expected = (with_gradients(getattr(space, name), first, second) for space in (ops, torchvision.ops))
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", OVERLAPS[:3])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (300, 1), (257, 3), (7, 513), (600, 1030)])
def test_values_have_torchvisions_bits_across_tiles(name, rows, columns):
    first, second = detections(Draw(rows), rows + columns).float().split([rows, columns])
    assert torch.equal(getattr(ops, name)(first, second), getattr(torchvision.ops, name)(first, second))


@for_overlaps
def test_a_point_has_finite_values_and_gradients(name):
    point = torch.tensor([[3.0, 3, 3, 3]])
    value, *gradients = with_gradients(getattr(ops, name), point, point)
    assert value.item() == 0
    assert all(gradient.isfinite().all() for gradient in gradients)


@for_overlaps
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers_never_overflow(name, dtype):
    top = min(torch.iinfo(dtype).max, 2**40)
    boxes = torch.tensor(
        [[0, 0, 10, 10], [20, 20, 30, 30], [0, 0, top, top], [top - 3, 0, top, 9], [top - 2, 0, top, 9]]
    )
    actual = getattr(ops, name)(boxes.to(dtype), boxes.to(dtype))
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual, getattr(torchvision.ops, name)(boxes.double(), boxes.double()).float())


@for_overlaps
def test_a_nan_reaches_only_its_own_pairs(name):
    boxes = detections(Draw(2), 12).float()
    for column in range(4):
        spoiled = boxes.clone()
        spoiled[3, column] = math.nan
        expected = torch.zeros(12, 12, dtype=torch.bool)
        expected[3], expected[:, 3] = True, True
        assert torch.equal(getattr(ops, name)(spoiled, spoiled).isnan(), expected)


def test_one_bare_box_is_a_row_as_in_torchvision():
    boxes = detections(Draw(3), 5).float()
    assert torch.equal(ops.box_iou(boxes[0], boxes), torchvision.ops.box_iou(boxes[0], boxes))


def test_a_long_gradient_sum_stays_accurate():
    one, many = torch.tensor([[0.0, 0, 10, 10]], requires_grad=True), torch.tensor([[1.0, 1, 12, 13]])
    (expected,) = torch.autograd.grad(ops.box_iou(one, many).sum(), one)
    (actual,) = torch.autograd.grad(ops.box_iou(one, many.expand(200_000, 4)).sum(), one)
    torch.testing.assert_close(actual, 200_000 * expected, rtol=2e-5, atol=0)


@pytest.mark.parametrize("mode", ["iou", "iof", "ios"])
@pytest.mark.parametrize("fmt", ["xyxy", "xywh", "cxcywh"])
def test_a_nan_in_any_place_of_either_box_shows(fmt, mode, device):
    box = torch.tensor([[2.0, 3, 8, 9]], device=device)
    spoiled = box.repeat(4, 1).fill_diagonal_(torch.nan)
    assert ops.box_iou(box, spoiled, fmt, mode=mode).isnan().all()
    assert ops.box_iou(spoiled, box, fmt, mode=mode).isnan().all()
