"""torch.jit's entry points, which skip the test on a torch that no longer has them."""

import pytest
import torch


def _require_torchscript():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")


def script(function):
    _require_torchscript()
    return torch.jit.script(function)


def trace(function, inputs):
    _require_torchscript()
    return torch.jit.trace(function, inputs)
