"""ultralytics as an oracle."""

from importlib.util import find_spec

import pytest
import torch
from torch import Tensor

from scenes.ultralytics import import_ultralytics


def ultralytics_module(name: str):
    if not find_spec("ultralytics"):
        pytest.skip("ultralytics is not installed")
    return import_ultralytics(name)


def in_radians(boxes: Tensor) -> Tensor:
    """Rotated boxes as ultralytics has them: clockwise, in radians."""
    return torch.cat([boxes[..., :4], -boxes[..., 4:].deg2rad()], -1)
