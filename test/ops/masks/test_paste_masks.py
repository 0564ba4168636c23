import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection.roi_heads import paste_masks_in_image

from mylib.ops import paste_masks

sizes = st.tuples(st.integers(1, 60), st.integers(1, 200))


@given(sizes, st.integers(1, 30), st.integers(1, 30))
def test_unaligned_is_torchvisions(size, height, width):
    masks = torch.rand(6, height, width)
    boxes = (torch.rand(6, 2, 2) * torch.tensor(size[::-1])).sort(1).values.flatten(1)
    boxes[:2] = boxes[:2].floor()
    expected = paste_masks_in_image(masks[:, None], boxes, size)[:, 0]
    torch.testing.assert_close(paste_masks(masks, boxes, size, None, aligned=False), expected)


@given(sizes, st.integers(1, 30), st.floats(-0.1, 1))
def test_aligned_weighs_each_mask_pixel_by_its_distance(size, side, threshold):
    masks = torch.rand(6, side, side, requires_grad=True)
    boxes = (torch.rand(6, 4) * 1.6 - 0.3) * torch.tensor(size[::-1] * 2)  # inverted ones too

    def weights(low, high, count):
        position = (torch.arange(count) + 0.5 - low[:, None]) / (high - low)[:, None] * side - 0.5
        return (1 - (position[:, :, None] - torch.arange(side)).abs()).clamp(min=0)

    x1, y1, x2, y2 = boxes.double().unbind(1)
    expected = weights(y1, y2, size[0]) @ masks.double() @ weights(x1, x2, size[1]).mT
    values = paste_masks(masks, boxes, size, None)
    torch.testing.assert_close(values, expected.float())
    assert torch.equal(paste_masks(masks, boxes, size, threshold), values >= threshold)
    upstream = torch.randn_like(values)
    ours, theirs = (torch.autograd.grad(result.float(), masks, upstream) for result in (values, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-4)


def test_the_threshold_itself_is_set(device):
    masks, box = torch.tensor([[[0.5, 0.25], [0.75, 0.0]]], device=device), torch.tensor([[1, 0, 3, 2]], device=device)
    assert paste_masks(masks, box, (2, 4)).int().tolist() == [[[0, 1, 0, 0], [0, 1, 0, 0]]]


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("box", [[50, 5, 60, 15], [5, -30, 15, -20], [math.nan, 5, 9, 9], [0, 0, math.inf, 9]], ids=str)
def test_a_box_outside_the_image_or_not_finite_gives_an_empty_mask(box, aligned, device):
    masks = torch.ones(2, 28, 28, device=device, requires_grad=True)
    boxes = torch.tensor([box, [5, 5, 15, 15.0]], device=device)
    assert paste_masks(masks, boxes, (40, 40), aligned=aligned).flatten(1).any(1).tolist() == [False, True]
    paste_masks(masks, boxes, (40, 40), None, aligned).sum().backward()
    assert not masks.grad[0].any() and masks.grad[1].any()


def test_a_box_of_no_width_is_empty_when_aligned_and_a_column_otherwise(device):
    masks, box = torch.ones(1, 28, 28, device=device), torch.tensor([[4.5, 2, 4.5, 8]], device=device)
    assert not paste_masks(masks, box, (10, 10)).any()
    assert paste_masks(masks, box, (10, 10), aligned=False)[0].any(0).nonzero().tolist() == [[4]]


@pytest.mark.parametrize("aligned", [True, False])
def test_a_huge_box_costs_no_more_than_the_image(aligned, device):
    masks = torch.zeros(1, 3, 3, device=device)
    masks[0, 1, 1] = 0.75
    values = paste_masks(masks, torch.tensor([[-1e12, -1e12, 1e12, 1e12]], device=device), (5, 5), None, aligned)
    torch.testing.assert_close(values, torch.full_like(values, 0.75))
