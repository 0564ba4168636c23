import math

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from support import torchscript
from support.exporting import export, for_exporters, in_onnx_runtime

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


def textbook_loss(logits, targets, alpha, gamma):
    right = logits.sigmoid() * targets + (-logits).sigmoid() * (1 - targets)
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (alpha * targets + (1 - alpha) * (1 - targets)) * (1 - right) ** gamma * entropy


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 1)], ids=str)
@pytest.mark.parametrize("shape", [(), (7,), (300, 1), (3, 1, 1), (3, 1, 7), (3, 300, 7)], ids=str)
def test_options_may_be_tensors_that_broadcast_and_learn(shape, order, device):
    def laid_out(tensor):
        return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(3)])

    given = laid_out(torch.randn(3, 300, 7)), laid_out(torch.rand(3, 300, 7)), torch.rand(shape), 1 + torch.rand(shape)
    results = []
    for loss, place, dtype in [(ops.sigmoid_focal_loss, device, torch.float32), (textbook_loss, "cpu", torch.float64)]:
        leaves = [tensor.to(place, dtype).detach().requires_grad_() for tensor in given]
        values = loss(*leaves)
        results.append([values, *torch.autograd.grad(values.square().sum(), leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_dtype=False, check_device=False)


@pytest.mark.parametrize("prepare", ["eager", "script", "fx", "compile"])
@pytest.mark.parametrize("name", ["alpha", "gamma"])
def test_one_option_may_be_a_parameter_beside_a_number(name, prepare):
    loss = {
        "eager": lambda function: function,
        "script": torchscript.script,
        "fx": lambda _: torch.fx.symbolic_trace(
            lambda inputs, targets, alpha, gamma: ops.sigmoid_focal_loss(inputs, targets, alpha, gamma)
        ),
        "compile": lambda function: torch.compile(function, fullgraph=True, backend="aot_eager"),
    }[prepare](ops.sigmoid_focal_loss)
    logits, targets, learnt = torch.randn(9, 4), torch.rand(9, 4).round(), torch.nn.Parameter(torch.tensor(0.75))
    options = {"alpha": 0.25, "gamma": 2} | {name: learnt}
    actual, expected = (call(logits, targets, **options).sum() for call in (loss, torchvision.ops.sigmoid_focal_loss))
    torch.testing.assert_close(*([total, *torch.autograd.grad(total, learnt)] for total in (actual, expected)))


def test_an_alpha_of_minus_one_in_a_tensor_weighs_both_classes_alike(device):
    logits, targets = torch.randn(20, 2, device=device), torch.rand(20, 2, device=device).round()
    alpha = torch.tensor([-1, 0.25], device=device, requires_grad=True)
    values = ops.sigmoid_focal_loss(logits, targets, alpha)
    torch.testing.assert_close(values[:, 0], torchvision.ops.sigmoid_focal_loss(logits, targets, -1)[:, 0])
    assert (torch.autograd.grad(values.sum(), alpha)[0] == 0).tolist() == [True, False]


@pytest.mark.parametrize("alpha", [0.25, -1])
def test_losses_have_torchvisions_strides(alpha, device):
    plain = torch.rand(4, 5, 6, device=device)
    layouts = [plain, plain.mT.contiguous().mT, torch.rand(6, 4, 10, device=device).permute(1, 2, 0)[:, ::2]]
    for logits in layouts:
        for targets in layouts:
            actual = ops.sigmoid_focal_loss(logits, targets, alpha)
            torch.testing.assert_close(
                actual, torchvision.ops.sigmoid_focal_loss(logits, targets, alpha), check_stride=True
            )


@for_exporters
@pytest.mark.parametrize(("alpha", "gamma"), [(0.25, 2.0), (1e-9, 0.0)])
def test_onnx_keeps_the_digits_of_confident_logits(exporter, alpha, gamma):
    def loss(logits, targets):
        return ops.sigmoid_focal_loss(logits, targets, alpha, gamma)

    sizes = torch.tensor([0.5, 9, 17, 18, 25, 200, 1e30, math.inf])
    arguments = torch.cat([sizes, -sizes]).repeat(2), torch.arange(2.0).repeat_interleave(16)
    (actual,) = in_onnx_runtime(export(loss, exporter, arguments))(*arguments)
    torch.testing.assert_close(actual, loss(*arguments), rtol=1e-5, atol=1e-36)
