import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from records import all_records
from records.point_sample import by_grid_sample

from mylib.ops import point_sample


@given(st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 9), st.integers(1, 9)), st.integers(1, 600))
def test_is_grid_sample(shape, count):
    input = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    points = (torch.rand(shape[0], count, 2, dtype=torch.float64) * 2 - 0.5).requires_grad_()
    upstream = torch.randn(*shape[:2], count, dtype=torch.float64)
    actual, expected = (
        (result, *torch.autograd.grad(result, (input, points), upstream))
        for result in (point_sample(input, points), by_grid_sample(input, points))
    )
    torch.testing.assert_close(actual, expected)


def test_centres_and_edges(device):
    image = torch.tensor([[[[10.0, 20.0], [30.0, 40.0]]]], device=device)
    points = torch.tensor([[[0.25, 0.25], [0.5, 0.25], [1.0, 0.75], [0.0, 0.0]]], device=device)
    assert point_sample(image, points).flatten().tolist() == [10, 15, 20, 2.5]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_points_are_not_narrowed_to_half_precision_features(dtype, device):
    stripes = (torch.arange(8192, device=device) % 2).to(dtype).view(1, 1, 1, -1)
    points = torch.tensor([[[8000.5 / 8192, 0.5], [8001.5 / 8192, 0.5]]], device=device)
    with torch.autocast(device, dtype):
        samples = point_sample(stripes, points)
    assert samples.dtype == dtype and samples.flatten().tolist() == [0, 1]


def test_a_point_outside_reads_no_pixel(device):
    input = torch.full((1, 2, 3, 3), math.nan, device=device, requires_grad=True)
    points = torch.tensor([[[2, 0.5], [0.5, -math.inf], [1e30, 1e30]]], device=device, requires_grad=True)
    samples = point_sample(input, points)
    samples.sum().backward()
    assert not samples.any() and not input.grad.any() and not points.grad.any()


def test_a_nan_point_spoils_only_its_own_sample(device):
    input = torch.ones(1, 1, 3, 3, device=device, requires_grad=True)
    samples = point_sample(input, torch.tensor([[[math.nan, 0.5], [0.5, 0.5]]], device=device))
    samples.sum().backward()
    assert samples.isnan().flatten().tolist() == [True, False] and input.grad.sum() == 1


def test_a_map_beyond_the_limit_is_refused():
    with pytest.raises(ValueError, match="at most 1073741824 pixels"):
        point_sample(torch.zeros(()).expand(1, 1, 2**16, 2**16), torch.zeros(1, 1, 2))


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (7, 7), (40, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_many_points_on_small_maps_match_the_reference(size, dtype):
    """Most are at the edge, so each corner is located apart."""
    record, points = all_records()["point_sample"], 2 * torch.rand(2, 1500, 2) - 0.5
    arguments = {"input": torch.randn(2, 3, *size).to(dtype), "points": points}
    record.assert_matches(record.with_gradients(record.function, arguments), record.expected(arguments), arguments)


@pytest.mark.parametrize("size", [(3, 5), (50, 61)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_a_channel_has_the_same_bits_alone_as_among_many(size, dtype):
    """Points take the lanes for one channel, and channels do if they are adjacent or the points are few."""
    input, points = torch.randn(2, 19, *size).to(dtype), 1.4 * torch.rand(2, 300, 2) - 0.2
    points[0, :2, 0], input[1, :, 0, 0] = torch.tensor([math.nan, math.inf]), math.nan
    alone = torch.cat([point_sample(channel, points) for channel in input.split(1, 1)], 1)
    same = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    same(point_sample(input.contiguous(memory_format=torch.channels_last), points), alone)
    same(point_sample(input, points[:, :5]), alone[..., :5])
