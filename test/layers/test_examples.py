"""The two examples learn what they promise."""

import re
import runpy
import sys

import pytest
import torch
from support import PROJECT_ROOT


@pytest.fixture
def run(monkeypatch, capsys):
    def run(example, *arguments):
        torch.set_num_threads(1)  # the tensors are too small to share out
        monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
        runpy.run_path(str(PROJECT_ROOT / "examples" / example), run_name="__main__")
        return [float(number) for number in re.findall(r"(\d+\.\d+)(?:%| pixels)", capsys.readouterr().out)]

    return run


def test_the_digit_classifier_reaches_95_percent(run):
    (accuracy,) = run("classify_digits.py")
    assert accuracy >= 95


def test_the_conv_gru_follows_the_crop(run, tmp_path):
    error, standing_still = run("follow_crop.py", "--steps", 80, "--output", tmp_path / "track.png")
    assert error < standing_still / 2
    assert (tmp_path / "track.png").exists()
