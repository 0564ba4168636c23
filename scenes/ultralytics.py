"""ultralytics as an oracle and a peer."""

import importlib
import os
import tempfile
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image
from torch import Tensor


def import_ultralytics(module: str) -> Any:
    """So that it stays off the network, out of the home folder and out of other libraries."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # it would set 1
    # Its import replaces these two for the whole process. Leaving the block puts them back.
    with patch.object(torch, "save", torch.save), patch.object(Image, "open", Image.open):
        return importlib.import_module(f"ultralytics.{module}")


def as_ultralytics_takes(*batch: Tensor) -> tuple[Tensor, ...]:
    """Its angles are clockwise radians, and its labels and flags are columns of floats."""
    scores, boxes, points, truth, labels, valid = batch
    boxes, truth = (torch.cat([b[..., :4], -b[..., 4:].deg2rad()], 2) for b in (boxes, truth))
    return scores, boxes, points, labels[..., None].float(), truth, valid[..., None].float()
