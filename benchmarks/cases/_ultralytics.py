"""Imports ultralytics so that it stays off the network and out of the home folder."""

import importlib
import os
import tempfile
from typing import Any

import torch


def import_ultralytics(module: str) -> Any:
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())
    os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # it would set 1
    return importlib.import_module(f"ultralytics.{module}")
