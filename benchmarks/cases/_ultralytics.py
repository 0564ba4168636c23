"""Imports ultralytics so that it stays off the network, out of the home folder and out of other libraries."""

import importlib
import os
import tempfile
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image


def import_ultralytics(module: str) -> Any:
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # it would set 1
    # Its import replaces these two for the whole process. Leaving the block puts them back.
    with patch.object(torch, "save", torch.save), patch.object(Image, "open", Image.open):
        return importlib.import_module(f"ultralytics.{module}")
