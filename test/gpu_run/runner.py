"""Runs jobs side by side, each in a process of its own and with a share of the time, and goes on past failures."""

import contextlib
import importlib
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

PASSED, FAILED, TIMED_OUT, NOT_STARTED, NOTHING_TO_RUN = (
    "passed",
    "FAILED",
    "TIMED OUT",
    "NOT STARTED",
    "nothing to run",
)
EXIT_WITH_NOTHING_TO_RUN = 5  # as pytest does

SECONDS_TO_WIND_UP = 4  # between an interrupt, on which pytest reports what has failed so far, and the kill
LOG_BYTES_OF_A_JOB = 60_000


@dataclass(frozen=True)
class Job:
    name: str
    function: str
    """As "module:name", so that only the job's process imports it. It returns an exit status."""
    arguments: tuple = ()


def command_job(name: str, *command) -> Job:
    return Job(name, "os:execvp", (str(command[0]), [str(word) for word in command]))


def _enter(job: Job, output: str) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
        stream.reconfigure(line_buffering=True)
    module, _, name = job.function.partition(":")
    sys.exit(int(getattr(importlib.import_module(module), name)(*job.arguments) or 0))


def _signal_group(process, number: int) -> None:
    """The job's process, and those that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)


def _shortened(text: bytes) -> bytes:
    half = LOG_BYTES_OF_A_JOB // 2
    return text if len(text) <= LOG_BYTES_OF_A_JOB else text[:half] + b"\n[...]\n" + text[-half:]


class Runner:
    def __init__(self, folder: Path, start_method: str = "spawn"):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.start_method, self.verdicts = folder, start_method, []
        self._lock = threading.Lock()

    def all_passed(self) -> bool:
        return set(self.verdicts) <= {PASSED, NOTHING_TO_RUN}

    def note(self, line: str) -> None:
        print(line, flush=True)
        with (self.folder / "summary.txt").open("a") as summary:
            print(line, file=summary)

    def run(self, log: str, jobs: list[Job], deadline: float, at_once: int = 1, overdraft: float = 1) -> list[str]:
        """Gives the verdicts. A job may take `overdraft` times its even share of the time that is left at its start."""

        def run_job(position: int) -> str:
            left, started = deadline - time.monotonic() - SECONDS_TO_WIND_UP, time.monotonic()
            limit = left * min(1, overdraft / math.ceil((len(jobs) - position) / at_once))
            verdict, output = self._run_process(jobs[position], limit) if limit > 0 else (NOT_STARTED, b"")
            line = f"{log:11}{jobs[position].name:48}{time.monotonic() - started:6.1f} s  {verdict}"
            with self._lock, (self.folder / f"{log}.log").open("ab") as file:
                file.write(f"===== {line}\n".encode() + _shortened(output))
                self.note(line)
            return verdict

        with ThreadPoolExecutor(at_once) as pool:
            verdicts = list(pool.map(run_job, range(len(jobs))))
        self.verdicts += verdicts
        return verdicts

    def _run_process(self, job: Job, limit: float) -> tuple[str, bytes]:
        with tempfile.NamedTemporaryFile() as output:
            process = multiprocessing.get_context(self.start_method).Process(target=_enter, args=(job, output.name))
            with self._lock:  # starting a process reaps the others, which is not safe beside another thread's `join`
                process.start()
            in_time = self._ends_within(process, limit)
            if not in_time:
                _signal_group(process, signal.SIGINT)
                self._ends_within(process, SECONDS_TO_WIND_UP)
                process.kill()
            _signal_group(process, signal.SIGKILL)
            self._ends_within(process, SECONDS_TO_WIND_UP)
            with self._lock:
                status = process.exitcode
            verdict = {0: PASSED, EXIT_WITH_NOTHING_TO_RUN: NOTHING_TO_RUN}.get(status, FAILED)
            return verdict if in_time else TIMED_OUT, output.read()

    def _ends_within(self, process, seconds: float) -> bool:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            with self._lock:
                if not process.is_alive():
                    return True
            time.sleep(0.05)
        return False
