import math
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.memory import peak_bytes
from torch.nn.functional import binary_cross_entropy_with_logits

from mylib.ops import assembled_mask_loss


def problem(count, depth, height, width):
    boxes = ((torch.rand(count, 2, 2) * 1.4 - 0.2) * torch.tensor([width, height])).sort(1).values.flatten(1)
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(depth, height, width), (count, depth)]]
    return *leaves, boxes, torch.rand(count, height, width)


def box_by_box(prototypes, coefficients, boxes, targets):
    losses = []
    for i, (x1, y1, x2, y2) in enumerate(boxes.ceil().clamp(min=0).long().tolist()):
        logits = (coefficients[i, :, None, None].double() * prototypes[:, y1:y2, x1:x2]).sum(0)
        losses.append(binary_cross_entropy_with_logits(logits, targets[i, y1:y2, x1:x2].double(), reduction="sum"))
    return torch.stack(losses).float()


@given(st.integers(1, 6), st.integers(0, 40), st.integers(1, 20), st.integers(1, 70))
def test_is_the_cross_entropy_of_each_box(count, depth, height, width):
    arguments, upstream = problem(count, depth, height, width), torch.randn(count)
    actual, expected = (
        (loss, *torch.autograd.grad(loss, arguments[:2], upstream))
        for loss in (assembled_mask_loss(*arguments), box_by_box(*arguments))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


def test_each_pixels_loss_is_accurate_however_small(device):
    logits = torch.linspace(-80, 80, 1001, device=device)[:, None]
    boxes, ones = torch.tensor([[0, 0, 1, 1]] * 1001, device=device), torch.ones(1001, 1, 1, device=device)
    expected = (-logits[:, 0].double()).exp().log1p().float()
    torch.testing.assert_close(assembled_mask_loss(ones[:1], logits, boxes, ones), expected, rtol=5e-7, atol=0)


@pytest.mark.subprocess
def test_so_it_is_on_a_cpu_without_fused_multiply_add():
    test = f"{__file__}::{test_each_pixels_loss_is_accurate_however_small.__name__}[cpu]"
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment, check=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float64], ids=str)
def test_targets_of_any_dtype(dtype):
    *arguments, targets = problem(4, 3, 9, 37)
    truth = targets > 0.5
    stored = truth.to(dtype) if dtype.is_floating_point else (truth * 200).to(dtype)
    for layout in (stored, stored.mT.contiguous().mT):
        assert torch.equal(assembled_mask_loss(*arguments, layout), assembled_mask_loss(*arguments, truth.float()))


def test_a_half_precision_sum_is_float32(device):
    zeros = torch.zeros(1, 400, 400, dtype=torch.float16, device=device)
    loss = assembled_mask_loss(zeros, zeros[0, :1, :1], torch.tensor([[0, 0, 400, 400]], device=device), zeros)
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(160_000 * math.log(2), rel=1e-5)


def test_targets_outside_a_box_do_not_count(device):
    prototypes, coefficients = (torch.ones(s, device=device, requires_grad=True) for s in [(1, 4, 4), (1, 1)])
    targets = torch.full((1, 4, 4), math.nan, device=device)
    targets[0, 1, 2] = 1
    loss = assembled_mask_loss(prototypes, coefficients, torch.tensor([[2, 1, 3, 2]], device=device), targets)
    loss.backward()
    assert loss.item() == pytest.approx(math.log1p(math.exp(-1)))
    assert prototypes.grad.nonzero().tolist() == [[0, 1, 2]] and coefficients.grad.isfinite().all()


def test_no_map_is_stored_for_each_mask():
    arguments = problem(300, 8, 160, 160)
    assert peak_bytes(lambda: assembled_mask_loss(*arguments).sum().backward(), "cpu") < arguments[3].nbytes / 4


def test_an_infinite_logit_gives_the_limit(device):
    prototypes, coefficients = torch.ones(1, 1, 1), torch.tensor([[math.inf], [-math.inf]]).repeat(2, 1)
    boxes, targets = torch.tensor([[0.0, 0, 1, 1]]).repeat(4, 1), torch.tensor([1.0, 0, 0, 1]).view(4, 1, 1)
    losses = assembled_mask_loss(*(tensor.to(device) for tensor in (prototypes, coefficients, boxes, targets)))
    assert losses.tolist() == [0, 0, math.inf, math.inf]
