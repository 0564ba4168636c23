"""The runner of the command for a GPU. test/emulator/test_rehearsal.py runs the whole command."""

import time

import pytest
from gpu_run import runner
from gpu_run.runner import Runner, command_job

pytestmark = pytest.mark.subprocess


def test_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SECONDS_TO_WIND_UP", 0.5)
    scripts = {"fails": "echo why; exit 1", "crashes": "kill -SEGV $$", "passes": "yes | head -c 1000000"}
    jobs = Runner(tmp_path)
    verdicts = jobs.run("some", [command_job(name, "sh", "-c", text) for name, text in scripts.items()], 1e12, 2)
    assert verdicts == [runner.FAILED, runner.FAILED, runner.PASSED]
    hangs = command_job("hangs", "sh", "-c", "trap '' INT; sleep 600")
    assert jobs.run("some", [hangs, hangs], time.monotonic() + 2, overdraft=2) == [runner.TIMED_OUT, runner.NOT_STARTED]
    log = (tmp_path / "some.log").read_text()
    assert "FAILED\nwhy\n" in log and len(log) < 100_000
    assert len((tmp_path / "summary.txt").read_text().splitlines()) == 5 and not jobs.all_passed()
