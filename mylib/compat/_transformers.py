"""Models that mylib 0.1.0 pickled under `accelerate(model)` name this function as their attention's `forward`."""

from typing import Any

from torch import nn


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)
