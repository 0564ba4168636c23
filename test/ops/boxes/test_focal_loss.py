import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from mylib import ops
from mylib.ops._definition import definition_of

BOTH = pytest.mark.parametrize(
    "loss", [ops.sigmoid_focal_loss, definition_of("sigmoid_focal_loss")], ids=["kernel", "definition"]
)


def with_gradient(loss, logits, targets, *options):
    logits = logits.clone().requires_grad_()
    values = loss(logits, targets, *options)
    return values.detach(), *torch.autograd.grad(values.sum(), logits)


@given(
    logits=st.lists(st.floats(-12, 12, width=32), min_size=1, max_size=40),
    target=st.sampled_from([0.0, 1.0, 0.3]),
    alpha=st.sampled_from([0.25, 0.0, 1.0, -1.0]),
    gamma=st.sampled_from([2.0, 0.0, 1.0, 1.5, 2.5]),
)
def test_float32_is_close_to_torchvisions_float64(logits, target, alpha, gamma):
    logits, targets = torch.tensor(logits), torch.full((len(logits),), target)
    actual = with_gradient(ops.sigmoid_focal_loss, logits, targets, alpha, gamma)
    expected = with_gradient(torchvision.ops.sigmoid_focal_loss, logits.double(), targets.double(), alpha, gamma)
    torch.testing.assert_close(actual, expected, rtol=5e-6, atol=1e-6 if target == 0.3 else 1e-30, check_dtype=False)


def test_easy_negatives_keep_their_digits():
    """The kernel has a short cut for them. torchvision's own formula loses these small values, even in float64."""
    logits, targets = torch.linspace(-28.5, 0, 5000), torch.zeros(5000).index_fill(0, torch.tensor([700, 4000]), 1)
    actual = with_gradient(ops.sigmoid_focal_loss, logits, targets)
    expected = with_gradient(definition_of("sigmoid_focal_loss"), logits.double(), targets.double())
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=0, check_dtype=False)


@BOTH
@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
@pytest.mark.parametrize("size", [20.0, 200.0, 1e30, math.inf])
def test_confident_logits_give_the_limits(loss, gamma, size):
    logits, targets = torch.tensor([size, -size, size, -size]), torch.tensor([1.0, 0, 0, 1])
    values, gradient = with_gradient(loss, logits, targets, 0.25, gamma)
    torch.testing.assert_close(values, torch.tensor([0, 0, 0.75 * size, 0.25 * size]))
    torch.testing.assert_close(gradient, torch.tensor([0, 0, 0.75, -0.25]))


@BOTH
def test_a_weight_of_zero_silences_an_infinite_logit(loss):
    values, gradient = with_gradient(loss, torch.tensor([math.inf]), torch.tensor([0.0]), 1.0)
    assert values.item() == 0 and gradient.item() == 0


def test_a_nan_stays_in_its_place():
    logits = torch.zeros(40).index_fill(0, torch.tensor(17), math.nan)
    for result in with_gradient(ops.sigmoid_focal_loss, logits, torch.zeros(40)):
        assert torch.equal(result.isnan(), logits.isnan())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sums_of_half_precision_are_float32(dtype):
    zeros = torch.zeros(600_000, dtype=dtype)
    total = ops.sigmoid_focal_loss(zeros, zeros, reduction="sum")
    assert total.dtype == torch.float32 and total.item() == pytest.approx(77_979, abs=1)
    assert ops.sigmoid_focal_loss(zeros, zeros, reduction="mean").item() == pytest.approx(total.item() / 600_000)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("logit_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_targets_may_have_any_real_dtype(dtype, logit_dtype):
    logits, targets = torch.linspace(-4, 4, 1100).to(logit_dtype), torch.arange(1100) % 3 == 0
    values, gradient = with_gradient(ops.sigmoid_focal_loss, logits, targets.to(dtype))
    expected = with_gradient(torchvision.ops.sigmoid_focal_loss, logits.double(), targets.double())
    torch.testing.assert_close(values, expected[0].to(torch.promote_types(logit_dtype, dtype)))
    torch.testing.assert_close(gradient, expected[1].to(logit_dtype))


def test_the_backward_keeps_only_the_arguments():
    logits, targets, saved = torch.randn(50, 7, requires_grad=True), torch.zeros(50, 7), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        ops.sigmoid_focal_loss(logits, targets, reduction="sum")
    assert saved == [logits.data_ptr(), targets.data_ptr()]


def test_without_alpha_even_a_huge_target_weighs_one(device):
    logits, targets = torch.tensor([0.5], device=device), torch.tensor([-(2.0**24)], device=device)
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    torch.testing.assert_close(ops.sigmoid_focal_loss(logits, targets, alpha=-1, gamma=0), expected)
