"""`python -m mylib run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import mylib
from mylib.compat import launcher

pytestmark = pytest.mark.subprocess

PROGRAM = """
import json, multiprocessing, os, sys

def work():
    import torch
    from torchvision.ops import batched_nms
    return batched_nms(torch.tensor([[0.0, 0, 1, 1]] * 2), torch.ones(2), torch.zeros(2), 0.5).tolist()

if __name__ == "__main__":
    assert "torch" not in sys.modules
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        spawned = pool.apply_async(work)
        own = work()
        assert spawned.get() == own
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(work) == own
    print(json.dumps([sys.argv[1:], own, os.environ.get("OWN_SITE")]))
    sys.exit(3)
"""


def run(folder, *words):
    path = os.pathsep.join([str(Path(mylib.__file__).parents[1]), str(folder / "site")])
    command = [sys.executable, "-m", "mylib", "run", *words]
    return subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)


def test_a_script_and_its_workers_are_switched_and_reported(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['OWN_SITE'] = 'ran'")
    done = run(tmp_path, "--report", "--check", "program.py", "--report", "-m", "a b")
    assert done.returncode == 3, done.stderr
    output, _, report = done.stdout.partition("\n")
    assert json.loads(output) == [["--report", "-m", "a b"], [0], "ran"]
    assert "torchvision.ops.batched_nms: 3 calls" in report and "Differences (0 in 3 compared calls)" in report


def test_a_module_is_switched_and_nothing_is_added_to_its_output(tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys, torch, torchvision\n"  # its own nms refuses these dtypes
        "print(sys.argv[1:], torchvision.ops.nms(torch.ones(1, 4).bfloat16(), torch.ones(1), 0.5).tolist())"
    )
    done = run(tmp_path, "-m", "program", "-h")
    assert (done.returncode, done.stdout) == (0, "['-h'] [0]\n"), done.stderr


@pytest.mark.parametrize(
    ("words", "message"), [([], "name a script"), (["-m"], "name a script"), (["--x", "a"], "--x")]
)
def test_a_bad_command_line_is_explained(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        launcher.main(words)
    assert message in capsys.readouterr().err
