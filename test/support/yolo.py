"""ultralytics as an oracle."""

import os

import pytest
import torch
from torch import Tensor


def ultralytics_module(name: str):
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    return pytest.importorskip(f"ultralytics.{name}")


def in_radians(boxes: Tensor) -> Tensor:
    """Rotated boxes as ultralytics has them: clockwise, in radians."""
    return torch.cat([boxes[..., :4], -boxes[..., 4:].deg2rad()], -1)
