"""`python -m mylib run`."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import mylib
from mylib.__main__ import main
from mylib.compat import launcher
from mylib.compat.launcher._program import command_for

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


def test_a_command_is_switched_and_nothing_is_added_to_its_output(tmp_path, monkeypatch):
    for folder in ("bin", "detect"):  # a folder of the command's name does not hide it
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/detect").write_text(
        f"#!{sys.executable}\nimport sys, torch, torchvision\n"  # its own nms refuses these dtypes
        "print(sys.argv[1:], torchvision.ops.nms(torch.ones(1, 4).bfloat16(), torch.ones(1), 0.5).tolist())\n"
        "print(hasattr(torchvision.ops.box_iou, '__wrapped__'))"
    )
    (tmp_path / "bin/detect").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    done = run(tmp_path, "--strict", "--only", "nms,ultralytics", "detect", "-h")
    assert (done.returncode, done.stdout) == (0, "['-h'] [0]\nFalse\n"), done.stderr


def test_python_runs_what_it_can(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    Path("package").mkdir()
    files = {"sh": "", "package/__main__.py": "", "tool": "#!/usr/bin/env python3", "job.sh": "#!/bin/sh"}
    for name, text in files.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    for program in (["sh"], ["package"], ["./tool", "x"], ["-m", "module"], ["-u", "absent.py"]):
        assert command_for(program) == [sys.executable, *program]
    assert command_for(["./job.sh", "x"]) == ["./job.sh", "x"]
    assert command_for(["torchrun", "x"]) == [str(Path(sysconfig.get_path("scripts"), "torchrun")), "x"]


COUNTS_SIGNALS = """
import os, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"SIGINT\\n"))
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"SIGUSR1\\n"))
signal.alarm(60)
print("ready", flush=True)
sys.stdin.read()
sys.exit(5)
"""


def test_a_signal_reaches_the_program_once(tmp_path):
    """The launcher starts with SIGINT ignored, as in a shell's background job."""
    (tmp_path / "program.py").write_text(COUNTS_SIGNALS)
    command = [sys.executable, "-m", "mylib", "run", "--report", tmp_path / "program.py"]
    command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(mylib.__file__).parents[1], start_new_session=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        for send, number in [(os.kill, signal.SIGINT), (os.killpg, signal.SIGINT), (os.kill, signal.SIGUSR1)]:
            time.sleep(0.5)  # signals that come together count as one
            send(process.pid, number)
            assert process.stdout.readline() == f"{number.name}\n"
        process.stdin.close()
        assert process.stdout.read().startswith("Nothing ran on mylib")
    assert process.returncode == 5


def test_an_option_before_the_command_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--report", "run", "job.py"])
    assert "--report" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["--x", "a"], "--x"),
        (["no-such-command"], "neither a script nor a command"),
        (["--skip", "nms,nsm", "a.py"], "--skip has 'nsm'"),
        (["--only"], "expected one argument"),
    ],
)
def test_a_bad_command_line_is_explained(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        launcher.main(words)
    assert message in capsys.readouterr().err
