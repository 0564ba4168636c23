"""Runs `test/gpu_run check` and `test/gpu_run sanitize`, which are meant for a GPU, on the emulator."""

import json
import os
import shutil
import subprocess
import sys

from gpu_run.timings import cases_by_operator
from records import all_records
from support import PROJECT_ROOT

from benchmarks.cases import all_benchmarks


def test_both_stages(tmp_path, tmp_path_factory):
    """The first stage builds, and the second takes a copy of the library, as if from another machine."""
    carried = shutil.copytree(PROJECT_ROOT / "build/cuda-host/emulator", tmp_path_factory.mktemp("carried") / "lib")
    environment = {name: value for name, value in os.environ.items() if name != "MYLIB_LIBRARY"}
    for stage, more in {"check": [], "sanitize": ["--library", carried / "libmylib.so"]}.items():
        command = [sys.executable, "test/gpu_run", stage, tmp_path, "--emulator", "--only", "nms", "--seconds", "3000"]
        result = subprocess.run([*command, *more], cwd=PROJECT_ROOT, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr + "".join(log.read_text() for log in tmp_path.glob("*.log"))
    passed = [line.split()[:2] for line in (tmp_path / "summary.txt").read_text().splitlines() if "s  passed" in line]
    for job in (
        ["tests", "nms"],
        ["tests", "test/ops/nms/test_nms.py"],
        ["build", "prebuilt"],
        ["sanitizers", "synccheck"],
    ):
        assert job in passed
    assert (tmp_path / "sanitizers.log").read_text().count("emulator: 1 operators are right") == 3
    assert json.loads((tmp_path / "benchmarks.jsonl").read_text())["wrong"] is None
    assert "| nms/sample" in (tmp_path / "benchmarks.md").read_text()
    assert len(list(tmp_path.iterdir())) <= 8


def test_every_operator_and_every_case_for_a_gpu_is_timed():
    groups = cases_by_operator(list(all_records()), every_case=True, samples_only=False)
    assert all(groups[name] for name in all_records())
    cases = {name for name, benchmark in all_benchmarks().items() if benchmark.runs_on("cuda")}
    assert "roi_align/masks" in cases and cases <= {name for names in groups.values() for name in names}
