"""Unmodified mmrotate under `python -m mylib run`. It needs its own mmdet, which `make test-mmrotate` installs."""

import importlib.util
import json
import math
import os
import subprocess
import sys

import pytest
from support import PROJECT_ROOT


@pytest.mark.subprocess
@pytest.mark.skipif(not importlib.util.find_spec("mmrotate"), reason="make test-mmrotate installs mmrotate")
def test_oriented_r_cnn_trains_and_is_validated_by_its_own_metric(tmp_path):
    paths = os.pathsep.join(map(str, (PROJECT_ROOT, PROJECT_ROOT / "test", os.environ.get("PYTHONPATH", ""))))
    command = [sys.executable, "-m", "mylib", "run", "-m", "support.mmrotate_model", tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, cwd=tmp_path, check=True, timeout=900)
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert {"box_iou_rotated", "nms_rotated", "roi_align_rotated_backward"} <= set(outcome["called"])
    assert math.isfinite(outcome["scalars"]["train/loss"]) and 0 <= outcome["scalars"]["val/dota/mAP"] <= 1
    assert outcome["true positives"] == [[0, 1]]
