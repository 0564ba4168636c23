"""Compares a call of another library with and without `mylib.accelerate`."""

import torch

import mylib
from mylib.compat.checking import map_tensors, mismatch, tensors_in
from mylib.compat.clients import widened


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


def assert_served_exactly(name, function, *arguments, autocast=True, flips=0.0):
    """With 16-bit tensors: the original's dtypes, its values in float32 rounded once, and no alarm from the check."""
    with torch.autocast("cpu", enabled=autocast):
        as_called = function(*arguments)
        with mylib.accelerate(check=True) as handle:
            got = function(*arguments)
    assert any(name in called for called in handle.calls) and not handle.differences, handle.report()
    assert [tensor.dtype for tensor in tensors_in(got)] == [tensor.dtype for tensor in tensors_in(as_called)]
    dtypes = iter(tensor.dtype for tensor in tensors_in(got))
    expected = map_tensors(lambda tensor: tensor.to(next(dtypes)), function(*map_tensors(widened, arguments)))
    assert mismatch(got, expected, flips) is None, mismatch(got, expected, flips)
    return got
