"""torch.jit's entry points, which skip the test on a torch that no longer has them."""

import pytest
import torch


def _or_skip(name):
    def call(*args, **kwargs):
        if not hasattr(torch.jit, name):
            pytest.skip(f"this torch has no torch.jit.{name}")
        return getattr(torch.jit, name)(*args, **kwargs)

    return call


script, trace, load = map(_or_skip, ("script", "trace", "load"))
