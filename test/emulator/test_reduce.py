"""The paths of the CUDA reductions that the record's small floating samples miss."""

import math

import pytest
import torch
from records import assert_identical
from records.reduce import random_values

from emulator import cuda_kernels
from mylib import ops


def with_gradient(function, input, dim):
    if not input.is_floating_point():
        return function(input, dim)
    result = function(input.requires_grad_(), dim)
    upstream = torch.arange(1, 1 + result.numel()).view(result.shape[::-1]).permute(list(range(result.dim()))[::-1])
    return result, *torch.autograd.grad(result, input, upstream.to(input.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        pytest.param((70_016,), None, id="inner, packed, in parts"),
        pytest.param((2, 9001), 1, id="inner, in parts"),
        pytest.param((3, 1600), 1, id="inner, across warps"),
        pytest.param((4200, 3), 1, id="inner, more tasks than blocks"),
        pytest.param((7, 5, 48), (0, 2), id="inner, two reduced axes"),
        pytest.param((5001, 3), 0, id="outer, few lanes, in parts"),
        pytest.param((600, 128), 0, id="outer, packed, in parts"),
        pytest.param((3, 37, 2, 48), 1, id="middle, packed"),
        pytest.param((4, 3, 9, 33), (0, 2), id="outer, two axes of each kind"),
    ],
)
def test_matches_the_cpu_exactly(shape, dim, dtype):
    for order, function in enumerate([ops.reduce_max, ops.reduce_min, ops.reduce_max]):
        input = random_values(math.prod(shape), dtype, seed=7 * order + order // 2).view(shape)
        with cuda_kernels(order):
            actual = with_gradient(function, input, dim)
        assert_identical(actual, with_gradient(function, input, dim))


@pytest.mark.parametrize("dim", [0, 1, 2, (0, 2), None], ids=str)
def test_views_that_must_not_be_packed(dim):
    values = random_values(6 * 5 * 34, torch.float32, 0).view(6, 5, 34)
    for view in (values[..., :32], values[:, :1, :32].expand(6, 8, 32), values[..., :1].expand(6, 5, 8), values.mT):
        with cuda_kernels():
            actual = with_gradient(ops.reduce_max, view.detach(), dim)
        assert_identical(actual, with_gradient(ops.reduce_max, view.detach(), dim))
