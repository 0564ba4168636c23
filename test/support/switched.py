"""Compares a call of another library with and without `mylib.accelerate`."""

import torch

import mylib
from mylib.compat.checking import mismatch, tensors_in


def _compared(call, flips):
    expected = call()
    with mylib.accelerate() as handle:
        got = call()
    assert mismatch(got, expected, flips) is None, mismatch(got, expected, flips)
    assert all(type(tensor) is torch.Tensor for tensor in tensors_in(got))
    return handle, got


def assert_switched(name, call, flips=0.0):
    """mylib runs a function with `name` in its name, and the result is the same. Returns it."""
    handle, got = _compared(call, flips)
    assert any(name in function for function in handle.calls), handle.report()
    return got


def assert_left_alone(reason, call):
    report = _compared(call, 0.0)[0].report()
    assert reason in report.partition("Left to the original")[2], report
