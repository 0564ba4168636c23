"""What FlopCounterMode counts."""

import pytest
import torch
from records.ms_deform_attn import problem
from torch.utils.flop_counter import FlopCounterMode

from mylib import ops


def flops(function):
    """Of the forward pass, and of both passes."""
    with FlopCounterMode(display=False) as counter:
        output = function()
        forward = counter.get_total_flops()
        output.sum().backward()
    return forward, counter.get_total_flops()


@pytest.mark.parametrize(("of_input", "of_weight"), [(True, True), (True, False), (False, True)])
def test_a_deformable_convolution_counts_as_a_plain_one(of_input, of_weight):
    x, weight = torch.randn(2, 4, 9, 7, requires_grad=of_input), torch.randn(6, 4, 3, 3, requires_grad=of_weight)
    expected = flops(lambda: torch.conv2d(x, weight, stride=2))
    assert flops(lambda: ops.deform_conv2d(x, torch.zeros(2, 18, 4, 3), weight, stride=2)) == expected


def test_groups_divide_the_count():
    x, weight = torch.randn(1, 4, 3, 3, requires_grad=True), torch.randn(6, 2, 3, 3)
    assert flops(lambda: ops.deform_conv2d(x, torch.zeros(1, 18, 1, 1), weight))[0] == 2 * weight.numel()


def test_the_attention_counts_as_its_weighted_sum():
    arguments = problem([(3, 4), (2, 2)], batch=2, queries=5, heads=3, depth=8, points=2)
    arguments["value"].requires_grad_()
    weights, samples = torch.randn(30, 1, 4, requires_grad=True), torch.randn(30, 4, 8, requires_grad=True)
    assert flops(lambda: ops.ms_deform_attn(**arguments)) == flops(lambda: weights @ samples)
