import re
import runpy
import sys

from PIL import Image
from support import PROJECT_ROOT

EXAMPLE = PROJECT_ROOT / "examples/undo_warp.py"


def test_the_network_undoes_the_warp_and_follows_torchvision(tmp_path, monkeypatch, capsys):
    picture = tmp_path / "warp.png"
    monkeypatch.setattr(sys, "argv", ["undo_warp.py", "--steps=120", "--compared-steps=10", f"--output={picture}"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out

    assert float(re.search(r"by at most (\S+)", printed)[1]) < 1e-4
    warped, restored = map(float, re.search(r"(\S+) warped, (\S+) restored", printed).groups())
    assert restored < warped / 5
    assert Image.open(picture).size == (768, 512)
