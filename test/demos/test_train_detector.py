"""The tutorial, at a quarter of its length."""

import re

import pytest
from PIL import Image

from examples import train_detector


@pytest.mark.inductor
def test_the_detector_learns_and_every_runtime_scores_alike(tmp_path, capsys):
    train_detector.main(["--steps", "100", "--out", str(tmp_path)])
    printed = capsys.readouterr()
    assert "100/100" in printed.err
    rows = re.findall(r"(\w[\w ]+?) +boxes (\S+)  masks (\S+)", printed.out)
    scores = {name: [float(boxes), float(masks)] for name, boxes, masks in rows}
    assert min(scores["PyTorch"]) > 0.3
    for runtime in ("ONNX Runtime", "OpenVINO"):
        assert scores[runtime] == pytest.approx(scores["PyTorch"], abs=0.005)
    assert Image.open(tmp_path / "detections.png").size == (1024, 512)
