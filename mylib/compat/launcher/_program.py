"""Finds the program that the launcher is to run, and passes signals on to it."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SECONDS_TO_DIE = 0.3


def command_for(program: list[str]) -> list[str]:
    """Python runs what it can. Anything else is a command, on the PATH or in this Python environment."""
    if program in ([], ["-m"]):
        raise ValueError("name a script, a module after -m, or a command")
    name = program[0]
    if name.startswith("-") or _is_for_python(Path(name)):
        return [sys.executable, *program]
    if not (found := shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))):
        raise ValueError(f"{name!r} is neither a script nor a command on the PATH")
    return [found, *program[1:]]


def _is_for_python(path: Path) -> bool:
    if path.is_dir():
        return (path / "__main__.py").exists()
    if not (path.is_file() and os.access(path, os.X_OK)) or path.suffix == ".py":
        return path.exists()
    with path.open("rb") as file:
        first_line = file.readline(256)
    return b"python" in first_line or not first_line.startswith((b"#!", b"\x7fELF"))


def wait_for(process: subprocess.Popen[bytes]) -> int:
    """The program gets each signal once, whether it was sent to the launcher or, as Ctrl-C is, to their whole group.

    An idle process in the same group tells the two apart: it dies of a signal that the program has got too.
    """

    def start_witness() -> subprocess.Popen[bytes]:
        return subprocess.Popen([shutil.which("cat", path=os.defpath) or "cat"], stdin=subprocess.PIPE)

    def pass_on(number: int, frame: object) -> None:
        try:
            witnesses[-1].wait(_SECONDS_TO_DIE)
        except subprocess.TimeoutExpired:
            process.send_signal(number)
        else:
            witnesses.append(start_witness())

    # A shell starts a background job with SIGINT ignored, and a witness would inherit that. It inherits no handler.
    for number in _PASSED_ON:
        signal.signal(number, lambda number, frame: process.send_signal(number))
    witnesses = [start_witness()]
    for number in _PASSED_ON:
        signal.signal(number, pass_on)
    status = process.wait()
    for witness in witnesses:
        with witness:  # this closes its input, which ends it
            pass
    return status
